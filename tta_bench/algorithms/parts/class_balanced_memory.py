"""RoTTA's memory of images, balanced over predicted classes."""

import math

import torch
from torch import Tensor

from tta_bench.algorithms.parts.state import Stateful

type Entry = tuple[Tensor, float, int]
"""An image [channels, height, width], the entropy of its prediction, and its index in the stream."""


class ClassBalancedMemory(Stateful):
    """Holds at most `capacity` images, and evicts old and uncertain ones.

    Args:
        capacity: The largest total number of entries.
        class_count: The number of classes; each has a quota of `capacity / class_count`.
        age_weight: The weight of an entry's age in its eviction score.
        entropy_weight: The weight of an entry's entropy in its eviction score.
    """

    def __init__(self, capacity: int, class_count: int, age_weight: float, entropy_weight: float) -> None:
        self.capacity, self.age_weight, self.entropy_weight = capacity, age_weight, entropy_weight
        self.entries_by_class: list[list[Entry]] = [[] for _ in range(class_count)]
        self.seen_count = 0

    def __len__(self) -> int:
        return sum(map(len, self.entries_by_class))

    def add(self, image: Tensor, label: int, entropy: float) -> None:
        """Store `image` if there is space or an entry with a higher eviction score. Every entry ages by one."""
        entry = (image.clone(), entropy, self.seen_count)
        class_entries = self.entries_by_class[label]
        if len(class_entries) >= self.capacity / len(self.entries_by_class):
            has_space = self._evict([class_entries], entry)
        elif len(self) >= self.capacity:
            largest_size = max(map(len, self.entries_by_class))
            has_space = self._evict([each for each in self.entries_by_class if len(each) == largest_size], entry)
        else:
            has_space = True
        if has_space:
            class_entries.append(entry)
        self.seen_count += 1

    def stack_entries(self) -> tuple[Tensor, Tensor]:
        """Return the images [entry_count, channels, height, width] and their ages divided by `capacity`."""
        images, _, stream_indices = zip(*(*entries for entries in self.entries_by_class), strict=True)
        ages = self.seen_count - torch.tensor(stream_indices).to(images[0].device, non_blocking=True)
        return torch.stack(images).contiguous(), ages / self.capacity

    def _evict(self, candidate_lists: list[list[Entry]], new_entry: Entry) -> bool:
        """Remove the candidate with the highest score if that exceeds `new_entry`'s, and return whether it did."""
        score, list_index, entry_index = max(  # ties go to the higher class index, then to the newer entry
            (self._compute_eviction_score(entry), list_index, entry_index)
            for list_index, entries in enumerate(candidate_lists)
            for entry_index, entry in enumerate(entries)
        )
        if score <= self._compute_eviction_score(new_entry):
            return False
        del candidate_lists[list_index][entry_index]
        return True

    def _compute_eviction_score(self, entry: Entry) -> float:
        _, entropy, stream_index = entry
        age_score = 1 / (1 + math.exp((stream_index - self.seen_count) / self.capacity))
        return self.age_weight * age_score + self.entropy_weight * entropy / math.log(len(self.entries_by_class))
