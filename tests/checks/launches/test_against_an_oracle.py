"""The path search, with its caches and summaries, agrees with a plain interpreter on random programs."""

import random
from collections import defaultdict
from typing import NamedTuple

import pytest
from cuda_projects import places, scan_text


class Pending(NamedTuple):
    line: int
    copy: tuple  # The lines of the calls that led to the launch.
    depth: int
    left_branch: bool


class RandomProgram:
    """Helpers, each of which may call those before it. Statements are tuples, and know their line."""

    def __init__(self, seed):
        self.random, self.lines, self.functions, self.called = random.Random(seed), [], [], set()
        for number in range(3):
            self.write(f"static void f{number}() {{")
            self.functions.append(self.block(0, in_loop=False))
            self.write("}")

    def write(self, text):
        self.lines.append(text)
        return len(self.lines)

    def block(self, depth, in_loop):
        statements = []
        for _ in range(self.random.randint(1, 3)):
            statements.append(self.statement(depth, in_loop))
            if statements[-1][0] in ("return", "throw", "break", "continue"):
                break
        return statements

    def statement(self, depth, in_loop):
        kinds = (
            ["launch"] * 5 + ["check"] * 5 + ["clear", "return", "throw"] + ["break", "continue"] * in_loop
        )
        kinds += ["if"] * 7 + ["while"] * 2 + ["do"] if depth < 3 else []
        kind = self.random.choice(kinds + ["call"] * 3 * bool(self.functions))
        if kind == "call":
            self.called.add(callee := self.random.randrange(len(self.functions)))
            return kind, self.write(f"f{callee}();"), callee
        if kind not in ("if", "while", "do"):
            texts = {
                "launch": "k<<<1, 1>>>()",
                "check": "use(cudaGetLastError())",
                "clear": "cudaGetLastError()",
            }
            return kind, self.write(texts.get(kind, kind) + ";")
        self.write("do {" if kind == "do" else f"{kind} (x) {{")
        first, second = self.block(depth + 1, in_loop or kind != "if"), []
        if kind == "if" and self.random.random() < 0.5:
            self.write("} else {")
            second = self.block(depth + 1, in_loop)
        self.write("} while (x);" if kind == "do" else "}")
        return kind, first, second


class Oracle:
    def __init__(self, program):
        self.functions, self.lost = program.functions, set()
        for number, body in enumerate(program.functions):
            if number not in program.called:
                self.lost |= {pending.line for pending in self.call(body, set(), 0, ())}

    def call(self, body, state, depth, copy):
        jumps = defaultdict(set)
        return self.settle(self.block(body, state, depth, copy, jumps) | jumps["return"], depth)

    def settle(self, state, depth):
        return {p._replace(depth=depth, left_branch=True) if p.depth > depth else p for p in state}

    def block(self, statements, state, depth, copy, jumps):
        for kind, *parts in statements:
            if kind == "launch":
                others = {p for p in state if (p.line, p.copy) != (parts[0], copy)}
                self.lost |= {p.line for p in others if not (p.left_branch and depth > p.depth)}
                state = state | {Pending(parts[0], copy, depth, False)}
            elif kind == "call":
                state = self.call(self.functions[parts[1]], state, depth, (*copy, parts[0]))
            elif kind == "if":
                arms = (self.block(arm, state, depth + 1, copy, jumps) for arm in parts)
                state = self.settle(set().union(*arms), depth)
            elif kind in ("while", "do"):
                state = self.loop(kind, parts[0], state, depth, copy, jumps)
            else:
                self.lost |= {p.line for p in state if kind == "clear"}
                jumps[kind] |= state
                state = set()
        return state

    def loop(self, kind, body, state, depth, copy, jumps):
        own = defaultdict(set)
        while True:
            ends = self.settle(self.block(body, state, depth, copy, own) | own["continue"], depth)
            if ends <= state:
                jumps["return"] |= own["return"]
                return (state if kind == "while" else ends) | self.settle(own["break"], depth)
            state = state | ends


@pytest.mark.parametrize("first_seed", range(0, 600, 200))
def test_random_programs(tmp_path, first_seed):
    verdicts = set()
    for seed in range(first_seed, first_seed + 200):
        program = RandomProgram(seed)
        scan = scan_text(tmp_path, "\n".join(program.lines))
        lost = Oracle(program).lost
        listing = "\n".join(f"{number} {line}" for number, line in enumerate(program.lines, 1))
        assert {line for _, line in places(scan)} == lost, f"seed {seed}\n{listing}"
        verdicts |= {number in lost for number, line in enumerate(program.lines, 1) if "<<<" in line}
    assert verdicts == {True, False}
