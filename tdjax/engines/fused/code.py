"""Writing LLVM IR as text: typed values, vectors, memory and counted loops."""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np


class Value(NamedTuple):
    """An LLVM value: a scalar of type `kind`, or a vector of `lanes` of them."""

    text: str
    kind: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.kind, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as intrinsics spell it in their names."""
        name = {"float": "f32", "double": "f64"}.get(self.kind, self.kind)
        return name if self.lanes == 1 else f"v{self.lanes}{name}"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def vector_type(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def kind_of(dtype: Any) -> str:
    """The LLVM type that holds a dtype in a register."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def size_of(kind: str) -> int:
    """Bytes in memory."""
    return {"float": 4, "double": 8, "ptr": 8, "i1": 1}.get(kind) or int(kind[1:]) // 8


def constant(number: Any, kind: str = "i64", lanes: int = 1) -> Value:
    """A literal, repeated in every lane."""
    floating = kind in ("float", "double")
    text = f"0x{struct.pack('>d', number).hex()}" if floating else str(int(number))
    return Value(text if lanes == 1 else f"splat ({kind} {text})", kind, lanes)


def constants(numbers: Sequence[int], kind: str = "i32") -> Value:
    """A literal vector of integers."""
    if len(numbers) == 1:
        return constant(numbers[0], kind)
    return Value(f"<{', '.join(f'{kind} {int(n)}' for n in numbers)}>", kind, len(numbers))


class Code:
    """The body of one function, with the declarations that it needs."""

    def __init__(self) -> None:
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._numbers = itertools.count()

    def module(self, header: str, attributes: str = "") -> str:
        """The whole module. `header` is the function's name and parameters, after `define`."""
        body = "\n".join([*self.entry, *self.lines, "ret void"])
        declarations = "\n".join(sorted(self.declarations))
        return f"define {header} nounwind {attributes} {{\n{body}\n}}\n{declarations}\n!0 = !{{}}\n"

    def emit(self, instruction: str, kind: str, lanes: int = 1) -> Value:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return Value(name, kind, lanes)

    def matched(self, *values: Value) -> list[Value]:
        """The values, with scalars repeated if any is a vector."""
        lanes = max(value.lanes for value in values)
        return [self.splat(value, lanes) for value in values]

    def binary(self, instruction: str, a: Value, b: Value | float) -> Value:
        a, b = self.matched(a, b if isinstance(b, Value) else constant(b, a.kind))
        kind = "i1" if "cmp" in instruction else a.kind
        return self.emit(f"{instruction} {a}, {b.text}", kind, a.lanes)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        condition, a, b = self.matched(condition, a, b)
        # Otherwise LLVM may make a branch of it, which random draws would mispredict.
        return self.emit(f"select {condition}, {a}, {b}, !unpredictable !0", a.kind, a.lanes)

    def any(self, flags: Value) -> Value:
        """Whether any lane is true."""
        return self.binary("icmp ne", self.cast("bitcast", flags, f"i{flags.lanes}", lanes=1), 0)

    def cast(self, instruction: str, value: Value, kind: str, lanes: int | None = None) -> Value:
        lanes = lanes or value.lanes
        if (kind, lanes) == (value.kind, value.lanes):
            return value
        return self.emit(f"{instruction} {value} to {vector_type(kind, lanes)}", kind, lanes)

    def call(self, name: str, kind: str, lanes: int, *args: Value) -> Value:
        result = vector_type(kind, lanes)
        self.declarations.add(f"declare {result} @{name}({', '.join(arg.type for arg in args)})")
        instruction = f"call {result} @{name}({', '.join(map(str, args))})"
        if kind != "void":
            return self.emit(instruction, kind, lanes)
        self.lines.append(instruction)
        return Value("", kind)

    def intrinsic(self, name: str, *args: Value, flags: Sequence[Value] = ()) -> Value:
        """Call an elementwise intrinsic whose operands and result have one type."""
        first, *rest = self.matched(*args)
        return self.call(f"llvm.{name}.{first.suffix}", *first[1:], first, *rest, *flags)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.text.startswith("%"):
            return Value(f"splat ({value})", value.kind, lanes)
        return self.shuffle(
            [self.insert(Value("poison", value.kind, lanes), value, 0)], [0] * lanes
        )

    def insert(self, vector: Value, value: Value, lane: int) -> Value:
        return self.emit(f"insertelement {vector}, {value}, i32 {lane}", *vector[1:])

    def extract(self, vector: Value, lane: int) -> Value:
        if vector.lanes == 1:
            return vector
        return self.emit(f"extractelement {vector}, i32 {lane}", vector.kind)

    def scalars(self, vector: Value, count: int | None = None) -> list[Value]:
        """The first `count` lanes, by default all. A scalar stands for any number of lanes."""
        return [self.extract(vector, lane) for lane in range(count or vector.lanes)]

    def shuffle(self, sources: Sequence[Value], picks: Sequence[int]) -> Value:
        """Pick lanes from one vector, or from two laid end to end."""
        first = sources[0]
        if len(picks) == 1:
            return self.extract(sources[picks[0] // first.lanes], picks[0] % first.lanes)
        second = sources[1] if len(sources) > 1 else first._replace(text="poison")
        return self.emit(
            f"shufflevector {first}, {second}, {constants(picks)}", first.kind, len(picks)
        )

    def join(self, parts: Sequence[Value]) -> Value:
        """Lay a power of two of scalars, or of equal vectors, end to end."""
        if len(parts) == 1:
            return parts[0]
        if parts[0].lanes == 1:
            vector = Value("poison", parts[0].kind, len(parts))
            for lane, part in enumerate(parts):
                vector = self.insert(vector, part, lane)
            return vector
        halves = [self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])]
        return self.shuffle(halves, range(2 * halves[0].lanes))

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """For each lane of some equal vectors, a power of two of them, the vector of its values.

        No shuffle crosses a block as long as a row. Within 16 bytes, that is the cheap kind.
        """
        length = rows[0].lanes
        count = min(length, len(rows))

        def dealt(vectors: list[Value], width: int) -> list[Value]:
            if width == 1:
                return vectors
            if len(vectors) == 1:
                halves = ([self.shuffle(vectors, range(i, vectors[0].lanes, 2))] for i in (0, 1))
            else:
                size, pairs = vectors[0].lanes, list(zip(vectors[::2], vectors[1::2], strict=True))
                evens = [
                    block + i % length + size * (i >= length)
                    for block in range(0, size, length)
                    for i in range(0, 2 * length, 2)
                ]
                halves = ([self.shuffle(p, [e + i for e in evens]) for p in pairs] for i in (0, 1))
            even, odd = (dealt(half, width // 2) for half in halves)
            return [column for pair in zip(even, odd, strict=True) for column in pair]

        return dealt([self.join(rows[i::count]) for i in range(count)], length)

    def split(self, vector: Value, lanes: int) -> list[Value]:
        """Cut a vector into parts of `lanes` lanes."""
        if vector.lanes <= lanes:
            return [vector]
        return [self.shuffle([vector], range(i, i + lanes)) for i in range(0, vector.lanes, lanes)]

    def allocate(self, size: int) -> Value:
        """Stack memory for the whole call, which LLVM turns into registers where it can."""
        name = f"%v{next(self._numbers)}"
        self.entry.append(f"{name} = alloca [{size} x i8], align {min(64, size & -size) or 1}")
        return Value(name, "ptr")

    def offset(self, pointer: Value, index: Value | int, stride: Value | int = 1) -> Value:
        """`pointer` plus `index * stride` bytes. The index is not negative."""
        index = constant(index) if isinstance(index, int) else self.cast("zext", index, "i64")
        distance = index if stride == 1 else self.binary("mul nsw", index, stride)
        return self.emit(f"getelementptr inbounds i8, {pointer}, {distance}", "ptr")

    def load(self, pointer: Value, kind: str, lanes: int = 1, *, fixed: bool = False) -> Value:
        """Read memory. `fixed` promises that nothing writes it during the call."""
        if kind == "i1":
            return self.binary("icmp ne", self.load(pointer, "i8", lanes, fixed=fixed), 0)
        access = f"load {vector_type(kind, lanes)}, {pointer}, align {size_of(kind)}"
        return self.emit(access + (", !invariant.load !0" if fixed else ""), kind, lanes)

    def store(self, value: Value, pointer: Value, *, pinned: bool = False) -> None:
        """Write memory. What is `pinned` stays there, and is never moved into a register."""
        value = self.cast("zext", value, "i8") if value.kind == "i1" else value
        instruction = "store volatile" if pinned else "store"
        self.lines.append(f"{instruction} {value}, {pointer}, align {size_of(value.kind)}")

    def prefetch(self, pointer: Value) -> None:
        """Start to bring a cache line in, for reading."""
        self.call("llvm.prefetch.p0", "void", 1, pointer, *(constant(n, "i32") for n in (0, 3, 1)))

    def copy(self, target: Value, source: Value, size: int) -> None:
        flag = constant(0, "i1")
        self.call("llvm.memcpy.p0.p0.i64", "void", 1, target, source, constant(size), flag)

    def variable(self, initial: Value) -> Value:
        """A cell that holds `initial` now."""
        cell = self.allocate(size_of(initial.kind) * initial.lanes)
        self.store(initial, cell)
        return cell

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        """End the current block by falling into a new one."""
        self.lines += [f"br label %{label}", f"{label}:"]

    @contextlib.contextmanager
    def when(self, condition: Value, repeat: str | None = None) -> Iterator[None]:
        """Run the block if `condition` holds, and then jump back to the label `repeat`, if any."""
        body, after = self.label(), self.label()
        self.lines += [f"br {condition}, label %{body}, label %{after}", f"{body}:"]
        yield
        self.lines += [f"br label %{repeat or after}", f"{after}:"]

    def computed_when(
        self, condition: Value, compute: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """Values that are computed only if `condition` holds, and must otherwise go unused."""
        self.begin(before := self.label())
        with self.when(condition):
            values = compute()
            self.begin(last := self.label())
        return [
            self.emit(f"phi {v.type} [{v.text}, %{last}], [poison, %{before}]", v.kind, v.lanes)
            for v in values
        ]

    @contextlib.contextmanager
    def loop(self, stop: Value | int, start: Value | int = 0, step: int = 1) -> Iterator[Value]:
        """Run the block for each i64 in `range(start, stop, step)`."""
        counter = self.variable(constant(start) if isinstance(start, int) else start)
        self.begin(head := self.label())
        index = self.load(counter, "i64")
        with self.when(self.binary("icmp slt", index, stop), repeat=head):
            yield index
            self.store(self.binary("add nuw nsw", index, step), counter)
