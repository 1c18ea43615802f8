"""The names that both planning and running a model use. Unlike the modules that implement them, it imports no torch."""

from typing import Literal

Precision = Literal["auto", "float32", "bfloat16"]

PLAIN_VIEW = "plain"
