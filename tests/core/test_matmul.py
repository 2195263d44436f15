import pytest
import torch

from tuner.core.ops import matmul


@pytest.fixture(params=["AMD", "another maker"])
def on_amd(request, monkeypatch):
    """Whatever this machine has. oneDNN runs on any processor, and the check that it rounds nothing still decides."""
    is_amd = request.param == "AMD"
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": is_amd, "avx512_bf16": True})
    matmul.onednn_is_faster.cache_clear()
    yield is_amd
    matmul.onednn_is_faster.cache_clear()


def test_onednn_is_switched_on_only_for_amd_and_only_during_the_product(on_amd, monkeypatch):
    settings = torch.backends.mkldnn.matmul
    before = settings.fp32_precision
    monkeypatch.setattr(torch, "equal", lambda *_: True)  # as on AMD, where oneDNN rounds nothing
    monkeypatch.setattr(torch, "mm", lambda *_, **__: settings.fp32_precision)
    assert matmul.multiply(torch.ones(128, 128), torch.ones(128, 128)) == ("bf16" if on_amd else before)
    assert matmul.multiply(torch.ones(2, 2), torch.ones(2, 2)) == before
    assert settings.fp32_precision == before != "bf16"


@pytest.mark.parametrize(("rows", "inner", "columns"), [(0, 5, 3), (4, 0, 3), (1, 64, 64), (300, 576, 512)])
def test_products_are_fp32_whichever_library_runs_them(rows, inner, columns, on_amd):
    a, b = torch.randn(inner, rows).T, torch.randn(columns, inner).T
    exact = a.double() @ b.double()
    padded = torch.full((rows, columns + 16), torch.nan)[:, :columns]
    before = torch.backends.mkldnn.matmul.fp32_precision
    for result, expected in [
        (matmul.multiply(a, b), exact),
        (matmul.multiply_batches(a.expand(2, -1, -1), b.expand(2, -1, -1))[1], exact),
        (matmul.multiply(a, b, out=padded), exact),
        (matmul.add_product(torch.ones(rows, columns), a, b), exact + 1),
        (matmul.add_product(torch.full((rows, columns), torch.nan), a, b, overwrite=True), exact),
    ]:
        torch.testing.assert_close(result.double(), expected, atol=3e-4, rtol=0)  # bf16 would be off by 0.2
    assert torch.backends.mkldnn.matmul.fp32_precision == before
