"""Convolutions for which oneDNN's first choice of kernel is wrong, on some CPU or version."""

import pytest

import primitive_cache as pc
from support.cases import Draw

torch = pytest.importorskip("torch")

CASES = {
    "deep padding": ((2, 48, 2, 4, 5), (64, 48, 5, 1, 1), (2, 1, 2), (4, 0, 0), (1, 1, 2), 1),
    "strided depth": ((3, 64, 3, 7, 4), (16, 64, 4, 1, 1), (2, 1, 1), (3, 0, 0), 1, 1),
    "depthwise 3-d": ((2, 16, 2, 2, 8), (16, 1, 5, 1, 1), 1, (2, 0, 0), 1, 16),
    "1x1": ((2, 48, 6, 6), (32, 48, 1, 1), 1, 0, 1, 1),
    "1-d 1x1": ((2, 64, 48), (64, 64, 1), 1, 0, 1, 1),
    "dilated and padded": ((3, 33, 9, 13), (32, 33, 3, 3), 1, (2, 1), 2, 1),
    "dilated": ((3, 19, 17, 41), (64, 19, 3, 1), 1, 0, (2, 1), 1),
    "small maps": ((1, 33, 1, 6, 2), (19, 33, 2, 1, 3), (2, 3, 1), (1, 0, 2), (2, 1, 1), 1),
    "one slice": ((1, 1, 1, 8, 6), (33, 1, 4, 4, 5), 1, (2, 3, 0), 1, 1),
    "3-d": ((1, 48, 3, 4, 24), (8, 48, 3, 3, 1), (1, 2, 1), (2, 1, 0), 1, 1),
    "3-d, one channel": ((1, 1, 6, 13, 19), (8, 1, 3, 2, 3), (3, 1, 1), 1, 1, 1),
    "long": ((1, 8, 544), (33, 8, 3), 1, 0, 1, 1),
    "wide": ((1, 19, 5, 152), (2, 19, 1, 4), 1, (0, 1), 1, 1),
}


@pytest.mark.usefixtures("dirty_scratch")
@pytest.mark.parametrize("backend", ["cpu", "cpu-bfloat16"], indirect=True)
@pytest.mark.parametrize("layout", ["plain", "channels_last"])
@pytest.mark.parametrize("part", ["result", "input's gradient", "weight's gradient"])
@pytest.mark.parametrize("case", CASES)
def test_values_match_float64(backend, layout, part, case):
    maps, filters, *options = CASES[case]
    draw, name = Draw(0), f"conv{len(maps) - 2}d"
    leaves = [torch.tensor(draw.array(*shape), requires_grad=True) for shape in (maps, filters)]
    y = getattr(torch.nn.functional, name)(*leaves, None, *options)
    y.backward(grad := torch.tensor(draw.array(*y.shape)))
    grad, x, weight = (backend.put(t.detach().numpy(), layout) for t in (grad, *leaves))

    if part == "result":
        backend.check(getattr(pc, name)(x, weight, None, *options), y.detach().numpy())
    else:
        index = int(part.startswith("weight"))
        mask = [n == index for n in range(3)]
        result = pc.conv_backward(grad, x, weight, *options, output_mask=mask)[index]
        backend.check(result, leaves[index].grad.numpy())
