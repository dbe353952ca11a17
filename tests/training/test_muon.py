import pytest
import torch

from ccformer.training import muon


@pytest.mark.parametrize("shape", [(32, 64), (96, 32)])
def test_steps_match_those_of_pytorch(shape):
    """PyTorch's iteration is in bf16, and scales updates to a root mean square of 0.2."""
    torch.manual_seed(0)
    initial = torch.randn(3, *shape)
    actual, expected = ([x.clone().requires_grad_() for x in initial] for _ in range(2))
    (optimizer,) = muon.create_muon_optimizers(actual)
    reference = torch.optim.Muon(expected, 0.02, 0.05, 0.9, adjust_lr_fn="match_rms_adamw")
    for gradients in torch.randn(4, *initial.shape):
        for matrices in (actual, expected):
            for matrix, gradient in zip(matrices, gradients, strict=True):
                matrix.grad = gradient.clone()
        optimizer.step(0.01)
        reference.step()
    actual_change, expected_change = (torch.stack(x) - initial for x in (actual, expected))
    assert (actual_change - expected_change).norm() < 0.03 * expected_change.norm()


def test_zero_gradient_gives_a_zero_update():
    assert not muon.orthogonalize_matrices(torch.zeros(2, 32, 32)).any()
