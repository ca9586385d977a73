"""Checks a contender's result, so that no wrong one is timed."""

import functools
import math
from collections.abc import Callable

import torch
from experts import OAI_ALPHA, OAI_LIMIT, Kinds
from moe.cases import Call, Case

EXACT_BOUND = 1e-2  # Of each token.
QUANTISED_BOUND = 2e-2  # Of all tokens together, from a reference that quantises by the same rule.
QUANTISED_TOKEN_BOUND = 0.1  # Of each token, from that reference.
# A peer quantises by its own rule, or from other roundings, so it is held to the exact reference.
QUANTISED_PEER_BOUND = 8e-2


def _by_group(values: torch.Tensor) -> torch.Tensor:
    groups = values.bfloat16().float().unflatten(1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)


def _by_row(values: torch.Tensor) -> torch.Tensor:
    rows = values.bfloat16().float()
    scales = (rows.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448).log2().ceil().exp2()
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales


class Checker:
    """Of some of one call's tokens, spread over it."""

    TOKENS = 256

    def __init__(self, case: Case, kinds: Kinds, call: Call) -> None:
        self._case, self._kinds, self._call = case, kinds, call
        self._tokens = slice(None, None, math.ceil(len(call.x) / self.TOKENS) | 1)
        self._expected = functools.cache(self._compute)

    def _compute(self, quantised: bool) -> torch.Tensor:
        kinds, call = self._kinds, self._call
        rounded = _by_group if self._case.format_name == "fp8" else _by_row
        if not quantised:
            rounded = torch.Tensor.float
        x, ids, scores = (each[self._tokens] for each in (call.x, call.ids, call.scores))
        out = torch.zeros_like(x, dtype=torch.float32)
        for kind in range(kinds.COUNT):
            sums = rounded(x) @ kinds.w13[kind].T
            if kinds.oai:
                gate, up = (sums + kinds.b13[kind]).clamp(max=OAI_LIMIT).chunk(2, -1)
                h = gate * (OAI_ALPHA * gate).sigmoid() * (up.clamp(min=-OAI_LIMIT) + 1)
            else:
                gate, up = sums.chunk(2, -1)
                h = torch.nn.functional.silu(gate) * up
            y = rounded(h) @ kinds.w2[kind].T + (kinds.b2[kind] if kinds.oai else 0)
            out += y * (scores * (ids % kinds.COUNT == kind)).sum(1, keepdim=True)
        return out

    def _result(self, run: Callable[[], None]) -> torch.Tensor:
        self._call.out.fill_(math.nan)
        torch.cuda.synchronize()
        run()
        torch.cuda.synchronize()
        return self._call.out.clone()

    def _error(self, out: torch.Tensor, quantised: bool, dim: int | None = None) -> float:
        right = self._expected(quantised)
        return float(((out[self._tokens] - right).norm(dim=dim) / right.norm(dim=dim)).max())

    def check(self, name: str, run: Callable[[], None], *, ours: bool, quantises: bool) -> float:
        """Returns the error from the reference that quantises nothing."""
        out = self._result(run)
        if ours and not torch.equal(out, self._result(run)):
            raise SystemExit(f"{name} gave different bits in two runs of {self._case}")
        if quantises:
            # One value of h that rounds the other way can move a token by several percent.
            bound = QUANTISED_BOUND if ours else QUANTISED_PEER_BOUND
            bound *= max(1, (4 if ours else 1.5) / len(out) ** 0.5)
            error = self._error(out, ours)
            if ours and not (worst := self._error(out, True, dim=1)) < QUANTISED_TOKEN_BOUND:
                raise SystemExit(f"{name} is off by {worst:.3g} in one token of {self._case}")
        else:
            error, bound = self._error(out, False, dim=1), EXACT_BOUND
        if not error < bound:
            raise SystemExit(f"{name} is off by {error:.3g} in {self._case}")
        return self._error(out, False)
