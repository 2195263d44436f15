import pytest
import torch

from tuner.core.ops import matmul


@pytest.mark.parametrize(("rows", "inner", "columns"), [(0, 5, 3), (4, 0, 3), (1, 64, 64), (300, 576, 512)])
def test_products_are_fp32_whichever_library_runs_them(rows, inner, columns):
    a, b = torch.randn(inner, rows).T, torch.randn(columns, inner).T
    exact = a.double() @ b.double()
    padded = torch.full((rows, columns + 16), torch.nan)[:, :columns]
    before = torch.backends.mkldnn.matmul.fp32_precision
    for result, expected in [
        (matmul.multiply(a, b), exact),
        (matmul.multiply(a, b, out=padded), exact),
        (matmul.add_product(torch.ones(rows, columns), a, b), exact + 1),
        (matmul.add_product(torch.full((rows, columns), torch.nan), a, b, overwrite=True), exact),
    ]:
        torch.testing.assert_close(result.double(), expected, atol=3e-4, rtol=0)  # bf16 would be off by 0.2
    assert torch.backends.mkldnn.matmul.fp32_precision == before
