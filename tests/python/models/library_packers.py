"""library_packers.py FOLDER: writes checkpoints with the quantisers' own packers, a folder each.

What the tensors stand for comes from the same library's reader, so that none of our own beliefs
about a format is in the reference.
"""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import compressed_tensors.quantization as ct
import torch
from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor
from quantised_checkpoints import AUTO_ROUND, AWQ, Quantised, gptq_config, modelopt_config, sized

CASE = sized("qwen3", hidden=256, width=128)
GROUP = 32


def compressed(preset):
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    weights = scheme.weights
    storage = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(storage)

    def pack(matrix):
        whole = weights.strategy == "tensor"
        rows, columns = weights.block_structure or (1, weights.group_size or matrix.shape[1])
        groups = matrix.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        low, high = groups.amin((1, 3)), groups.amax((1, 3))
        if whole:
            low, high = low.min()[None], high.max()[None]
        state = {"weight": matrix}
        if weights.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            low, high, weights, state.get("weight_global_scale")
        )
        stored = compressor.compress(state, scheme)
        values = compressor.decompress(stored, scheme)["weight"].float()
        return {f".{name}": tensor for name, tensor in stored.items()}, values

    config = ct.QuantizationConfig(
        config_groups={"group_0": scheme}, format=storage, quantization_status="compressed"
    )
    return Quantised(CASE, config.model_dump(mode="json"), pack)


def modelopt_nvfp4(matrix):
    packed, scales, multiplier = NVFP4QTensor.quantize(matrix, 16)
    values = packed.dequantize(scale=scales, double_scale=multiplier, block_sizes={-1: 16})
    return {"": packed._quantized_data, "_scale": scales, "_scale_2": multiplier}, values


def modelopt_mxfp8(matrix):
    packed, scales = MXFP8QTensor.quantize(matrix)
    return {"": packed._quantized_data, "_scale": scales}, packed.dequantize(scale=scales)


def on_a_grid(matrix, groups, symmetric, bits=4):
    """A Linear whose weights are exactly levels, and its scales and zero points, [rows, groups]."""
    top = 2**bits - 1
    shape = len(matrix), int(groups.max()) + 1
    scales = (matrix.abs().max() * 2 / top * (1 + torch.rand(shape))).half().float()
    zeros = torch.randint(top + 1, shape).float()
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    scale, zero = scales[:, groups], zeros[:, groups]
    linear = torch.nn.Linear(matrix.shape[1], len(matrix), bias=False).requires_grad_(False)
    linear.weight.copy_(((matrix / scale + zero).round().clamp(0, top) - zero) * scale)
    return linear, scales, zeros


def tensors_of(module):
    return {f".{name}": tensor.clone() for name, tensor in module.state_dict().items()}


def gptqmodel(matrix, settings, order=None):
    rows, columns = matrix.shape
    groups = (torch.arange(columns) if order is None else order.argsort()) // GROUP
    bits, symmetric = settings["bits"], settings["sym"]
    module = TorchLinear(bits, GROUP, symmetric, settings["desc_act"], columns, rows, bias=False)
    module.pack_original(*on_a_grid(matrix, groups, symmetric, bits), groups.int())
    values = module.dequantize_weight().T.float()
    if settings.get("checkpoint_format") != "gptq_v2":
        convert_gptq_v2_to_v1_format_module(
            module, SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        )
    return tensors_of(module), values


def gptq(**settings):
    config = gptq_config(**settings)
    return Quantised(
        CASE,
        config,
        partial(gptqmodel, settings=config),
        ordered="_proj" if config["desc_act"] else None,
    )


def autoawq(matrix):
    linear, scales, zeros = on_a_grid(matrix, torch.arange(matrix.shape[1]) // GROUP, False)
    module = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    values = dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, GROUP)
    return tensors_of(module), values.T.float()


def auto_round(packing_format, symmetric):
    def pack(matrix):
        rows, columns = matrix.shape
        kind = dynamic_import_quant_linear_for_packing(packing_format, 4, GROUP, symmetric)
        module = kind(4, GROUP, columns, rows, False)
        module.device = "cpu"
        module.pack(*on_a_grid(matrix, torch.arange(columns) // GROUP, symmetric), device="cpu")
        return tensors_of(module), module(torch.eye(columns)).T.float()

    return Quantised(CASE, AUTO_ROUND | {"sym": symmetric, "packing_format": packing_format}, pack)


# Each name starts with the format in which the experts are served.
PRESETS = {
    "fp8": ("FP8", "FP8_DYNAMIC", "FP8_BLOCK"),
    "int4": ("W4A16", "W4A16_ASYM"),
    "int8": ("W8A16", "W8A8"),
    "mxfp4": ("MXFP4A16",),
    "mxfp8": ("MXFP8",),
    "nvfp4": ("NVFP4", "NVFP4A16"),
}
CHECKPOINTS = {
    **{f"{kind}-{name}": compressed(name) for kind, names in PRESETS.items() for name in names},
    "nvfp4-modelopt": Quantised(CASE, modelopt_config("NVFP4"), modelopt_nvfp4),
    "mxfp8-modelopt": Quantised(CASE, modelopt_config("MXFP8"), modelopt_mxfp8),
    "int4-gptq": gptq(),
    "int4-gptq-zero-points": gptq(sym=False),
    "int4-gptq-v2": gptq(sym=False, checkpoint_format="gptq_v2"),
    "int8-gptq": gptq(bits=8),
    "int4-gptq-ordered": gptq(sym=False, desc_act=True),
    "int4-awq": Quantised(CASE, AWQ, autoawq),
    "int4-auto-round": auto_round("auto_round:auto_gptq", symmetric=True),
    "int4-auto-round-gptq-zero-points": auto_round("auto_round:auto_gptq", symmetric=False),
    "int4-auto-round-zero-points": auto_round("auto_round", symmetric=False),
}

if __name__ == "__main__":
    for name, checkpoint in CHECKPOINTS.items():
        checkpoint.save(Path(sys.argv[1], name))
