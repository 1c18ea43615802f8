"""Serialization of adapter state, the check of its keys, and migration from older versions."""

import json
import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from algorithm_helpers import make_batches, make_source_model
from torch import nn

from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.adapter_state import restore_adapter
from tta_bench.algorithms.parts.state import INITIAL_VALUE, Stateful, deserialize_state, serialize_state
from tta_bench.core.errors import InputError
from tta_bench.core.plugins import get_algorithm_version


class Holder(Stateful):
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Entry(NamedTuple):
    label: int
    age: float


@dataclass(frozen=True, slots=True)
class FrozenEntry:
    label: int


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.activation = nn.Linear(2, 2), torch.relu
        self.history, self.call_count = [], 0
        self.register_buffer("entries", torch.zeros(0, 2))
        self.register_buffer("mean", None)
        self.register_buffer("last", torch.zeros(2), persistent=False)

    def forward(self, inputs):
        self.history.append(inputs)
        self.call_count += 1
        self.entries, self.mean, self.last = torch.cat([self.entries, inputs]), inputs.mean(dim=0), inputs[-1]


def serialize_through_json(value):
    tensors = {}
    return json.loads(json.dumps(serialize_state(value, tensors))), tensors


def transfer_state(saved_object, new_object):
    return deserialize_state(new_object, *serialize_through_json(saved_object), torch.device("cpu"))


@pytest.mark.parametrize(
    "expected",
    [
        deque([1, (2, "a")], maxlen=3),
        defaultdict(list, {0: [1.5], (1, "key"): []}),
        defaultdict(int, {np.int64(2): 1}),
        OrderedDict(b=1, a=2),
        Counter(a=2),
        {1, 2},
        [Entry(1, float("inf")), FrozenEntry(2), SimpleNamespace(age=3)],
        np.arange(6, dtype=np.uint16).reshape(2, 3).T,
        np.array(["left", "right"]),
        np.zeros((0, 4), dtype=np.float32),
        np.array(0.5),
        np.float64(0.1),
        torch.tensor([1.5], dtype=torch.float64),
    ],
    ids=lambda value: type(value).__name__,
)
def test_value_is_restored_with_its_type(expected):
    actual = transfer_state(Holder(value=expected), Holder(value=None)).value
    assert type(actual) is type(expected)
    assert repr(actual) == repr(expected)


def test_defaultdict_keeps_the_factory_that_start_created():
    saved, new = (Holder(queues=defaultdict(lambda: deque(maxlen=2))) for _ in range(2))
    saved.queues[0].extend([1, 2, 3])
    transfer_state(saved, new)
    assert new.queues == {0: deque([2, 3])}
    assert new.queues[1].maxlen == 2


@pytest.mark.parametrize("create_rng", [np.random.default_rng, np.random.RandomState, random.Random])
def test_rng_continues_its_sequence(create_rng):
    saved = Holder(rng=create_rng(5))
    saved.rng.random()
    assert transfer_state(saved, Holder(rng=create_rng(5))).rng.random() == saved.rng.random()


def test_module_attributes_and_changing_buffers_are_restored():
    saved, new = Holder(queue=Queue()), Holder(queue=Queue())
    saved.queue(torch.rand(3, 2))
    saved.queue.layer.eval().labels = [1, 2]
    transfer_state(saved, new)
    for name in ("history", "call_count", "entries", "mean", "last"):
        torch.testing.assert_close(getattr(new.queue, name), getattr(saved.queue, name), rtol=0, atol=0)
    assert new.queue.layer.labels == [1, 2]
    assert not new.queue.layer.training


def test_objects_and_generators_on_a_library_module_are_restored():
    saved, new = Holder(layer=nn.Linear(2, 2)), Holder(layer=nn.Linear(2, 2))
    saved.layer.entries, saved.layer.rng = [FrozenEntry(1), SimpleNamespace(age=3)], np.random.default_rng(5)
    transfer_state(saved, new)
    assert new.layer.entries == saved.layer.entries
    assert new.layer.rng.random() == saved.layer.rng.random()


def test_callable_stateful_object_on_a_module_is_restored():
    class Average(Holder):
        def __call__(self):
            return self.total

    saved, new = Holder(queue=Queue()), Holder(queue=Queue())
    saved.queue.average, new.queue.average = Average(total=3), Average(total=0)
    assert transfer_state(saved, new).queue.average() == 3


def test_entries_that_start_as_one_frozen_instance_are_restored_separately():
    initial_entry, expected = FrozenEntry(0), [FrozenEntry(1), FrozenEntry(2)]
    assert transfer_state(Holder(entries=expected), Holder(entries=[initial_entry] * 2)).entries == expected
    assert initial_entry == FrozenEntry(0)


@pytest.mark.parametrize("array", [np.zeros(2, [("label", int)]), np.ma.array([1, 2], mask=[True, False])])
def test_array_that_would_lose_its_fields_or_mask_is_refused(array):
    with pytest.raises(TypeError, match=r"cannot save Holder\.value"):
        serialize_through_json(Holder(value=array))


def test_optimizer_continues_with_plain_tensor_pending_gradient_and_scheduler():
    def create_holder():
        shift = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.Adam([shift], 0.1)
        return Holder(shift=shift, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2))

    def train(holder):
        holder.optimizer.step()
        holder.scheduler.step()
        holder.shift.square().sum().backward()

    saved, new = create_holder(), create_holder()
    for _ in range(3):
        train(saved)
    transfer_state(saved, new)
    for holder in (saved, new, saved, new):
        train(holder)
    assert torch.equal(new.shift, saved.shift)


def test_shared_and_cyclic_references_stay_shared():
    entries = [1]
    saved = Holder(first=entries, second=entries, child=Holder())
    saved.child.parent = saved
    new = transfer_state(saved, Holder(first=[], second=[], child=Holder(parent=None)))
    assert new.first == [1]
    assert new.first is new.second
    assert new.child.parent is new


@pytest.mark.parametrize(
    ("saved", "new", "message"),
    [
        (Holder(total=1, extra=2), Holder(total=0), "Holder has unknown keys extra"),
        (Holder(), Holder(total=0), "Holder has missing keys total"),
        (Holder(bank=Holder(old=1)), Holder(bank=Holder(new=0)), "bank has unknown keys old and missing keys new"),
        (Holder(head=nn.Linear(2, 2)), Holder(head=nn.Linear(2, 2, bias=False)), "head has unknown keys bias"),
        (Holder(head=nn.Linear(2, 2, bias=False)), Holder(head=nn.Linear(2, 2)), "head has missing keys bias"),
        (Holder(head=nn.Linear(1, 2)), Holder(head=nn.Linear(2, 2)), r"shape \[2, 1\]; expected \[2, 2\]"),
        (Holder(head=nn.Linear(2, 2)), Holder(head=None), r"start\(\) must create"),
    ],
)
def test_mismatched_state_is_refused(saved, new, message):
    with pytest.raises(InputError, match=message):
        transfer_state(saved, new)


def test_attribute_that_a_method_creates_later_is_restored():
    class Lazy(Stateful):
        def update(self):
            self.total = 3

    saved = Lazy()
    saved.update()
    assert transfer_state(saved, Lazy()).total == 3


def test_rollback_deletes_attributes_created_since():
    holder = Holder(total=1)
    state, tensors = serialize_through_json(holder)
    holder.total, holder.extra = 2, 3
    deserialize_state(holder, state, tensors, torch.device("cpu"), is_rollback=True)
    assert vars(holder) == {"total": 1}


def test_renamed_attribute_keeps_its_stored_key():
    class Renamed(Holder):
        state_keys = {"image_count": "seen"}

    assert vars(transfer_state(Holder(seen=7), Renamed(image_count=0))) == {"image_count": 7}
    assert vars(transfer_state(Renamed(image_count=7), Holder(seen=0))) == {"seen": 7}


def test_unsupported_value_raises_with_its_location():
    queue = Queue()
    queue.history.append(object())
    with pytest.raises(TypeError, match=r"cannot save Holder\.queue\.history\.0 of type object"):
        serialize_state(Holder(queue=queue), {})


def test_state_cannot_instantiate_an_arbitrary_class():
    state = {"object": [["value", {"object": [], "class": ["pathlib", "Path"]}]]}
    with pytest.raises(InputError, match="needs the module-level class 'Path'"):
        deserialize_state(Holder(value=None), state, {}, torch.device("cpu"))


class Version1(algorithms["tent-clf"]):
    def create_optimizer(self, parameters, lr, weight_decay):
        return torch.optim.SGD(parameters, lr, momentum=0.9)


class Version2(Version1):
    class Settings(Version1.Settings):
        lr: float = 0.5
        added_setting: int = 1

    version = 2
    previous_defaults = {1: {"lr": 1e-4}}

    def start(self):
        super().start()
        self.added_attribute = 5

    def create_optimizer(self, parameters, lr, weight_decay):
        return torch.optim.SGD(parameters, lr, momentum=0.9, nesterov=True)

    def migrate_state(self, state, version):
        return state | {"added_attribute": INITIAL_VALUE}


def migrate_adapter(source, old_class, new_class, old_settings=None, new_settings=None):
    old = old_class(source, old_class.Settings(**old_settings or {}))
    new = new_class(source, new_class.Settings(**new_settings or {}))
    old(make_batches(source)[0])
    settings = old.settings.model_dump(mode="json")
    restore_adapter(new, *serialize_through_json(old), version=get_algorithm_version(old_class), settings=settings)
    return old, new


def test_migration_keeps_weights_and_momentum_and_uses_new_options(model):
    old, new = migrate_adapter(make_source_model(model), Version1, Version2)
    torch.testing.assert_close(new.parameters, old.parameters, rtol=0, atol=0)
    torch.testing.assert_close(new.optimizer.state_dict()["state"], old.optimizer.state_dict()["state"])
    assert new.added_attribute == 5
    assert {"lr": 0.5, "nesterov": True}.items() <= new.optimizer.param_groups[0].items()


@pytest.mark.parametrize(("old_settings", "new_settings"), [({"lr": 0.01}, {}), ({}, {"lr": 0.5}), ({"steps": 2}, {})])
def test_migration_refuses_a_setting_that_the_user_changed(model, old_settings, new_settings):
    with pytest.raises(InputError, match="another setting"):
        migrate_adapter(make_source_model(model), Version1, Version2, old_settings, new_settings)


def test_newer_state_and_older_state_without_migration_are_refused(model):
    class WithoutMigration(Version1):
        version = 2

    for old_class, new_class in ((Version2, Version1), (Version1, WithoutMigration)):
        with pytest.raises(InputError, match="another algorithm version"):
            migrate_adapter(make_source_model(model), old_class, new_class)
