"""Many small, independent networks as one batched matmul, their optimiser, and CUDA-graph capture.

Row g of every tensor here belongs to network g (one seed, or one agent of one seed), and no operation mixes rows.
Samples are columns, so a layer is W @ x with x of shape (G, features, B). A layer with few outputs, such as a
critic's last, is then about ten times faster on a CPU than with samples as rows.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, TypeVar

import torch
from torch import Tensor, nn

Result = TypeVar("Result")


class MLP(nn.Module):
    """G networks with ReLU between layers of the given sizes. Each one's parameters are one row of `flat`."""

    def __init__(self, copies: int, sizes: list[int], used_inputs: Annotated[Tensor, "G F"] | None = None) -> None:
        super().__init__()
        shapes = [shape for inputs, outputs in pairwise(sizes) for shape in ((outputs, inputs), (outputs, 1))]
        counts = [rows * columns for rows, columns in shapes]
        self.flat = nn.Buffer(torch.zeros(copies, sum(counts)))  # (G, P): Adam and the targets work on this alone
        # W1, b1, W2, b2, ... are windows on that memory: `params` for learning, `constants` for frozen calls.
        self.constants = [x.view(copies, *shape) for x, shape in zip(self.flat.split(counts, 1), shapes, strict=True)]
        self.params = [x.detach().requires_grad_() for x in self.constants]
        self.used_inputs = torch.ones(copies, sizes[0]) if used_inputs is None else used_inputs.float()
        self.reset()

    def reset(self) -> None:
        """Draw weights as nn.Linear does. Padding is left out of the fan-in, so a big agent cannot shrink a small one's."""
        for layer, (weight, bias) in enumerate(zip(self.constants[::2], self.constants[1::2], strict=True)):
            used = self.used_inputs[:, None] if layer == 0 else torch.ones_like(weight[:, :1])  # (G, 1, inputs)
            bound = used.sum(2, keepdim=True).rsqrt()
            weight.uniform_(-1, 1).mul_(bound * used)
            bias.uniform_(-1, 1).mul_(bound)

    def forward(self, x: Annotated[Tensor, "G F B"], frozen: bool = False) -> Annotated[Tensor, "G out B"]:
        """With `frozen`, gradients still flow to x but none is computed for the weights."""
        params = self.constants if frozen else self.params
        if rounded := torch.get_float32_matmul_precision() == "medium":  # --fast-matmul; Adam's weights stay float32
            x, *params = (part.bfloat16() for part in (x, *params))
        for k in range(0, len(params), 2):
            x = torch.baddbmm(params[k + 1], params[k], x.relu_() if k else x)
        return x.float() if rounded else x


class Adam(nn.Module):
    """torch.optim.Adam for an MLP, with a gradient clip, a step count and the right to sit out for each network."""

    def __init__(self, net: MLP, learning_rate: float, max_grad_norm: float | None = None) -> None:
        super().__init__()
        self.flat, self.params = net.flat.detach(), net.params
        self.learning_rate, self.max_grad_norm = learning_rate, max_grad_norm
        self.mean = nn.Buffer(torch.zeros_like(net.flat))
        self.square = nn.Buffer(torch.zeros_like(net.flat))
        self.count = nn.Buffer(torch.zeros_like(net.flat[:, :1]))

    def step(self, loss: Annotated[Tensor, "G"], active: Annotated[Tensor, "G"] | None = None) -> None:
        """Descend each network's own loss. Where `active` is 0, weights, moments and count all stay as they are."""
        # The sum hands every row exactly its own gradient. Only this net's weights are asked for, so a loss that
        # runs through another net (an actor's, through its critic) cannot move that one.
        grad = torch.cat([g.flatten(1) for g in torch.autograd.grad(loss.sum(), self.params)], 1)  # (G, P)
        if self.max_grad_norm is not None:
            grad *= (self.max_grad_norm / (grad.norm(dim=1, keepdim=True) + 1e-6)).clamp_(max=1)
        on = torch.ones_like(self.count) if active is None else active[:, None]
        self.count.add_(on)
        self.mean.lerp_(grad, 0.1 * on)
        self.square.lerp_(grad.square_(), 0.001 * on)
        count = self.count.clamp(min=1)
        spread = (self.square / (1 - 0.999**count)).sqrt_().add_(1e-8)
        self.flat.addcdiv_(self.mean * (on / (1 - 0.9**count)), spread, value=-self.learning_rate)


class Moments(nn.Module):
    """The running mean and deviation of F features for each of G rows. NaN means "not seen" and is skipped."""

    def __init__(self, copies: int, features: int) -> None:
        super().__init__()
        self.sums = nn.Buffer(torch.zeros(3, copies, 1, features, dtype=torch.float64))  # of 1, x and x^2

    def learn(self, x: Annotated[Tensor, "G B F"], decay: float = 1.0) -> None:
        x = x.double()
        self.sums.mul_(decay).add_(torch.stack([(~x.isnan()).double(), x, x * x]).nansum(2, keepdim=True))

    def forward(self) -> tuple[Annotated[Tensor, "G 1 F"], Annotated[Tensor, "G 1 F"]]:
        """A feature that has not varied gets a deviation of 1, so that dividing by it is safe."""
        mean, square = self.sums[1:] / self.sums[0].clamp(min=1e-9)
        variance = square - mean * mean
        return mean.float(), variance.where(variance > 1e-13 * square, 1).sqrt().float()


def capture(step: Callable[[], Result], enabled: bool) -> Callable[[], Result]:
    """Record `step` as a CUDA graph on its fourth call and replay it from then on; one call is always one step.

    `step` must have fixed shapes, never wait for the host, and keep its state in tensors that it changes in place.
    Each replay draws fresh random numbers, and overwrites the tensors that the previous one returned.
    """
    if not enabled:
        return step
    graph, side_stream, calls = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0
    recorded: list[Result] = []

    def replay() -> Result:
        nonlocal calls
        calls += 1
        if calls <= 3:  # cuBLAS and autograd must first set themselves up, away from the default stream
            side_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side_stream):
                result = step()
            torch.cuda.current_stream().wait_stream(side_stream)
            return result
        if not recorded:
            with torch.cuda.graph(graph):  # records the kernels without running them
                recorded.append(step())
        graph.replay()
        return recorded[0]

    return replay
