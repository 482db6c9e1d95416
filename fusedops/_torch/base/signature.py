"""How an operator's record of arguments lies along its schema."""

import ast
from collections.abc import Sequence
from functools import reduce
from operator import attrgetter, itemgetter
from typing import Any


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields")


def _paths(name: str, kind: Any) -> list[tuple[str, ...]]:
    """The attributes that lead to each argument that a field holds."""
    return [(name, each) for each in kind._fields] if _is_record(kind) else [(name,)]


class Signature:
    """The record's fields, with those of each record within it, are in the schema's order.

    Saved programs hold the schemas, so these only ever gain arguments at the end, with defaults.
    Such an argument's field has its name, and may stand anywhere.
    """

    def __init__(self, schema: str, record: Any) -> None:
        declared = schema[schema.index("(") + 1 : schema.index(") ->")].split(",")
        types, named = zip(*[each.split() for each in declared], strict=True)
        self.names = [each.partition("=")[0] for each in named]
        added = dict(each.split("=") for each in named if "=" in each)
        self._defaults = [ast.literal_eval(added.get(name, "None")) for name in self.names]
        self._ends_in_list = types[-1] == "Tensor[]"
        self._tensors_at = [at for at, kind in enumerate(types) if kind.startswith("Tensor")]
        self.tensor_names = [self.names[at] for at in self._tensors_at]

        fields = {name: _paths(name, kind) for name, kind in record.__annotations__.items()}
        paths = [path for each in fields.values() for path in each]
        if len(paths) != len(self.names):
            raise TypeError(f"{record.__name__} has the fields {paths}: expected {self.names}")
        late = [path for name in added for path in paths if path[-1] == name]
        self._paths = [path for path in paths if path not in late] + late
        self.arguments = attrgetter(*map(".".join, self._paths))
        self._record, self._fields = record, []
        for name, kind in record.__annotations__.items():
            take = itemgetter(*map(self._paths.index, fields[name]))
            self._fields.append((kind if _is_record(kind) else None, take))

    def traced_arguments(self, call: Any) -> list[Any]:
        """As `arguments`, which torch.compile can't follow."""
        return [reduce(getattr, path, call) for path in self._paths]

    def tensors(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Those of `tensor_names`, spread. One that is optional may be None."""
        tensors = [arguments[at] for at in self._tensors_at]
        return self.spread(tensors) if self._ends_in_list else tensors

    def record(self, arguments: Sequence[Any]) -> Any:
        """The dispatcher leaves out last arguments that have their defaults."""
        values = [*arguments, *self._defaults[len(arguments) :]]
        return self._record(
            *[take(values) if kind is None else kind(*take(values)) for kind, take in self._fields]
        )

    def padded(self, values: Sequence[Any]) -> list[Any]:
        """One for each argument, with None for those that were left out."""
        return [*values, *[None] * (len(self.names) - len(values))]

    def spread(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """With a list's items as further arguments: autograd.Function does not look into lists."""
        if not self._ends_in_list:
            return arguments
        *others, items = arguments
        return [*others, *items]

    def gathered(self, names: Sequence[str], spread: Sequence[Any]) -> Sequence[Any]:
        """The reverse, to one value for each of `names`."""
        if not self._ends_in_list:
            return spread
        at = len(names) - 1
        return [*spread[:at], list(spread[at:])]
