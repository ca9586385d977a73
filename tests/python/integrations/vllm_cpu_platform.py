"""A platform plugin with which vLLM 0.36 runs on an x86 CPU, for which it has no published build.

On x86 it wants a Triton for CPUs, which is not published either. On other CPUs it has a model
runner that needs none, so this platform says that it is one of those. The older build's kernels do
the arithmetic. The runner's bookkeeping ops are newer, and are written here for plain sampling.
"""

import itertools

import torch


def _requests(slots, starts):
    """Each request's slot in the runner's tables, and the span of its tokens in the batch."""
    return zip(slots.tolist(), itertools.pairwise(starts.tolist()), strict=False)


class Bookkeeping:
    def gather_block_table_cpu(table, out, slots, counts, rows):
        for row, slot in enumerate(slots.tolist()):
            out[row, : counts[slot]] = table[slot, : counts[slot]]

    def compute_slot_mapping_cpu(table, out, slots, starts, positions, size, enabled, padding):
        out.fill_(padding)
        for slot, (begin, end) in _requests(slots, starts) if enabled else ():
            at = positions[begin:end]
            out[begin:end] = table[slot, at // size] * size + at % size

    def prepare_prefill_inputs_cpu(ids, _, slots, starts, tokens, prompt_lengths, computed):
        for slot, (begin, end) in _requests(slots, starts):
            if computed[slot] < prompt_lengths[slot]:
                ids[begin:end] = tokens[slot, computed[slot] :][: end - begin]

    def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
        lengths.zero_()
        for row, (slot, (begin, end)) in enumerate(_requests(slots, starts)):
            positions[begin:end] = computed[slot] + torch.arange(end - begin)
            lengths[row] = computed[slot] + end - begin

    def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prompt_lengths, *_):
        for row, (slot, (_, end)) in enumerate(_requests(slots, starts)):
            if lengths[row] > prompt_lengths[slot]:
                ids[end - 1] = last[slot]
        return starts[1 : len(slots) + 1].long() - 1

    def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, tokens):
        spans = _requests(slots, starts)
        return torch.cat([tokens[s, computed[s] + 1 :][: e - b] for s, (b, e) in spans]).long()

    def apply_logit_bias_cpu(logits, slots, positions, *options):
        least_lengths, stop_counts, _, stops, _ = options[-5:]  # Of them, only `min_tokens`.
        for row, slot in enumerate(slots.tolist()):
            if positions[row] + 1 < least_lengths[slot]:
                logits[row, stops[slot, : stop_counts[slot]].long()] = -torch.inf

    def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
        scores = logits.float().clone()
        for row, slot in enumerate(slots.tolist()):
            if temperatures[slot] > 0:
                seed = hash((int(seeds[slot]), int(positions[row])))
                noise = torch.empty_like(scores[row])
                noise.exponential_(generator=torch.Generator().manual_seed(seed))
                scores[row] /= temperatures[slot] if apply_temperature else 1
                scores[row] -= noise.log()
        return scores.argmax(-1)

    def post_update_cpu(slots, computed, last, _, sampled, counts, __, starts, tokens, lengths):
        for row, (slot, (begin, end)) in enumerate(_requests(slots, starts)):
            computed[slot] += end - begin
            if counts[row]:
                last[slot] = tokens[slot, lengths[slot]] = sampled[row, 0]
                lengths[slot] += 1


def activate():
    return f"{__name__}.Platform"


def __getattr__(name):
    """vLLM calls `activate` before its own platforms can be imported."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuArchEnum, CpuPlatform

    class Platform(CpuPlatform):
        @classmethod
        def get_cpu_architecture(cls):
            return CpuArchEnum.OTHER

        @classmethod
        def register_triton_kernel_overrides(cls):
            for op, function in vars(Bookkeeping).items():
                if op.endswith("_cpu"):
                    setattr(torch.ops._C, op, function)

    return Platform
