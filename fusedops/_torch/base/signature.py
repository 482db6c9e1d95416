"""How an operator's record of arguments lies along its schema."""

import ast
from collections.abc import Sequence
from typing import Any


class Signature:
    """The record's fields, with those of each record within it, are in the schema's order.

    Saved programs hold the schemas, so these only ever gain arguments at the end, with defaults.
    Such an argument's field has its name, and may stand anywhere.
    """

    def __init__(self, schema: str, record: Any) -> None:
        declared = schema[schema.index("(") + 1 : schema.index(") ->")].split(",")
        types, named = zip(*[each.split() for each in declared], strict=True)
        self.names = [each.partition("=")[0] for each in named]
        defaults = dict(each.split("=") for each in named if "=" in each)
        self.tensors_at = [at for at, kind in enumerate(types) if kind in ("Tensor", "Tensor?")]
        self.ends_in_list = types[-1] == "Tensor[]"
        self._record = record
        self._defaults = [ast.literal_eval(defaults.get(name, "None")) for name in self.names]

        fields: list[str] = []
        self._spans: list[tuple[Any, int, int]] = []
        for name, kind in record.__annotations__.items():
            inner = getattr(kind, "_fields", ())
            self._spans.append((kind if inner else None, len(fields), len(fields) + len(inner)))
            fields += inner or [name]
        self._is_record = [kind is not None for kind, _, _ in self._spans]
        added = [fields.index(name) for name in defaults]
        self._order = [at for at in range(len(fields)) if at not in added] + added
        self._places = [self._order.index(at) for at in range(len(fields))]
        self._is_in_order = self._order == self._places == sorted(self._order)
        if len(fields) != len(self.names):
            raise TypeError(f"{record.__name__} has the fields {fields}: expected {self.names}")

    def arguments(self, call: Any) -> list[Any]:
        values: list[Any] = []
        for at, field in enumerate(call):
            if self._is_record[at]:
                values.extend(field)
            else:
                values.append(field)
        return values if self._is_in_order else [values[at] for at in self._order]

    def record(self, arguments: Sequence[Any]) -> Any:
        """The dispatcher leaves out last arguments that have their defaults."""
        values = [*arguments, *self._defaults[len(arguments) :]]
        if not self._is_in_order:
            values = [values[at] for at in self._places]
        return self._record(
            *[values[a] if kind is None else kind(*values[a:b]) for kind, a, b in self._spans]
        )

    def padded(self, values: Sequence[Any]) -> list[Any]:
        """One for each argument, with None for those that were left out."""
        return [*values, *[None] * (len(self.names) - len(values))]

    def spread(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """With a list's items as further arguments: autograd.Function does not look into lists."""
        if not self.ends_in_list:
            return arguments
        *others, items = arguments
        return [*others, *items]

    def gathered(self, spread: Sequence[Any]) -> Sequence[Any]:
        at = len(self.names) - 1
        return [*spread[:at], list(spread[at:])] if self.ends_in_list else spread
