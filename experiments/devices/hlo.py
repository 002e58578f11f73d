"""Read what a compiled program would do on a GPU from XLA's text of it."""

import dataclasses
import functools
import math
import re
from collections import Counter

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*?\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = \(?(\w*)\[?([\d,]*).*? ([a-z-]+)\((.*)", re.M)
_CALLED = re.compile(r"(?:calls|body|condition|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)")
_CONTRACTED = re.compile(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^\]}]*)')
_HOST = re.compile(r'custom_call_target="[^"]*callback|is_host_transfer=true| (?:in|out)feed\(')


@dataclasses.dataclass
class Work:
    """`calls` and `operations` count every trip of a loop, or one where the number is unknown.

    A GPU waits for the host at each branch, and at each trip of a loop of unknown length.
    """

    calls: Counter[str] = dataclasses.field(default_factory=Counter)
    operations: Counter[str] = dataclasses.field(default_factory=Counter)
    waits: Counter[str] = dataclasses.field(default_factory=Counter)
    training: list[Counter[str]] = dataclasses.field(default_factory=list)
    """The waits in each loop whose steps take a gradient, and those that decide if it goes on."""
    backward: int = 0  # How many gradients deep its deepest instruction is.

    def add(self, other: "Work", times: int = 1) -> None:
        for ours, theirs in [(self.calls, other.calls), (self.operations, other.operations)]:
            ours.update({name: times * count for name, count in theirs.items()})
        self.waits += other.waits
        self.training += other.training
        self.backward = max(self.backward, other.backward)


def read(text: str) -> Work:
    """The work of a whole program. One that calls the host is refused."""
    if _HOST.search(text):
        raise ValueError("It calls back to the host.")
    bodies = dict(_COMPUTATION.findall(text))

    @functools.cache
    def work_of(computation: str) -> Work:
        work, types = Work(), {}
        for name, dtype, sizes, kind, rest in _INSTRUCTION.findall(bodies[computation]):
            types[name] = dtype, [int(size) for size in sizes.split(",") if size]
            target = _found(r'custom_call_target="([^"]*)', rest)
            trips = _found(r'known_trip_count":\{"n":"(\d+)', rest)
            depth = _found(r'op_name="([^"]*)', rest).count("transpose(")
            inner = Work(backward=depth)
            for called in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(rest))):
                inner.add(work_of(called))
            if kind == "conditional" or (kind == "while" and not trips):
                own = Counter(["loops" if kind == "while" else "branches"])
                inner.waits += own
                inner.training += [own] * bool(inner.training)
            if kind == "while" and inner.backward > depth:
                inner.training.append(inner.waits)
                inner.backward = depth  # What lies between two runs of this loop is no step.
            if target:
                inner.calls[re.sub(r"^__|_ffi$", "", target).replace("$", "_")] += 1
            if axes := _CONTRACTED.search(rest):
                operand, shape = types[_found(r"%([\w.-]+)", rest)]
                length = math.prod(shape[int(axis)] for axis in re.findall(r"\d+", axes[1]))
                algorithm = _found(r"(?i)algorithm\W+(?:alg_)?dot_(\w+)", rest)
                inner.operations[algorithm.lower() or operand] += (
                    2 * length * math.prod(types[name][1])
                )
            work.add(inner, int(trips or 1))
        return work

    return work_of(_found(r"(?m)^ENTRY %(\S+)", text))


def _found(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""
