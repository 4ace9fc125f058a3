"""Small networks in few operations: many as one batched matmul, their optimiser, a GRU, and CUDA-graph capture.

At these sizes, calling an operation costs about as much as its arithmetic. So each piece here does what one of torch's
does, in fewer calls, and a test holds the two together.

A stack holds G networks of one shape: one for each seed, or for each agent of each seed. Row g of every tensor here
belongs to network g, and no operation mixes rows. One large product is far quicker than G small ones.

Samples are columns, so a layer is W @ x with x of shape (G, features, B). A layer with few outputs, such as a
critic's last, is then about ten times faster on a CPU than with samples as rows.

To add a network to a learner, give it an optimiser and, if it needs one, a target:

    self.critic2 = stacked.MLP(...)
    self.target_critic2 = self.critic2.make_target()
    self.critic2_adam = stacked.Adam(self.critic2, learning_rate)
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from envs import UserError


class MLP(nn.Module):
    """G networks with ReLU between layers of the given sizes. Each one's parameters are one row of `flat`."""

    def __init__(
        self,
        copies: int,
        sizes: list[int],  # of the input, each hidden layer and the output
        used_inputs: Annotated[Tensor, "G F"] | None = None,  # False where a network's input is only padding
        weight_scale: float = 1.0,  # of every layer's starting weights, against nn.Linear's
    ) -> None:
        super().__init__()
        self.sizes = sizes
        self.weight_scale = weight_scale
        self.used_inputs = torch.ones(copies, sizes[0]) if used_inputs is None else used_inputs.float()
        self.follows: Tensor | None = None  # in a target network, the `flat` of the network that it follows

        shapes = []
        for inputs, outputs in pairwise(sizes):
            shapes += [(outputs, inputs), (outputs, 1)]  # W and b
        counts = [rows * columns for rows, columns in shapes]
        self.flat = nn.Buffer(torch.zeros(copies, sum(counts)))  # (G, P): Adam and the targets work on this alone

        # W1, b1, W2, b2, ... are windows on that same memory: `params` for learning, `constants` for frozen calls.
        pieces = self.flat.split(counts, 1)
        self.constants = [piece.view(copies, *shape) for piece, shape in zip(pieces, shapes, strict=True)]
        self.params = [constant.detach().requires_grad_() for constant in self.constants]
        self.reset()

    def reset(self) -> None:
        """Draw weights as nn.Linear does, uniformly within 1 / sqrt(inputs), and multiply them by `weight_scale`."""
        weights, biases = self.constants[::2], self.constants[1::2]
        for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            # Padding is not counted among the inputs, or a big agent would shrink a small one's weights.
            used = self.used_inputs[:, None] if layer == 0 else torch.ones_like(weight[:, :1])  # (G, 1, inputs)
            bound = used.sum(2, keepdim=True).rsqrt()
            weight.uniform_(-1, 1).mul_(bound * used).mul_(self.weight_scale)
            bias.uniform_(-1, 1).mul_(bound)
        self.drawn = self.flat.sum()  # see require_as_drawn

    def make_target(self) -> MLP:
        """A copy of these networks, which `restart` and `update_targets` keep in step with them."""
        target = MLP(len(self.flat), self.sizes, self.used_inputs)
        target.flat.copy_(self.flat)
        target.follows = self.flat.detach()
        return target

    def forward(self, x: Annotated[Tensor, "G F B"], frozen: bool = False) -> Annotated[Tensor, "G out B"]:
        """With `frozen`, gradients still flow to x but none is computed for the weights."""
        params = self.constants if frozen else self.params
        rounded = torch.get_float32_matmul_precision() == "medium"  # --fast-matmul; Adam's weights stay float32
        if rounded:
            x = x.bfloat16()
            params = [param.bfloat16() for param in params]
        for layer, (weight, bias) in enumerate(zip(params[::2], params[1::2], strict=True)):
            if layer > 0:
                x = x.relu_()
            x = torch.baddbmm(bias, weight, x)  # b + W @ x, for all G networks at once
        return x.float() if rounded else x


class Flat(NamedTuple):
    """The weights of one network of torch's own layers, laid out as those of an MLP with G = 1."""

    flat: Annotated[Tensor, "1 P"]
    params: list[Tensor]  # windows on that memory


def flatten(weights: Iterable[Tensor]) -> Flat:
    """Move these weights into one row. One operation on the row then changes them all."""
    params = list(weights)
    row = nn.utils.parameters_to_vector(params).detach()
    nn.utils.vector_to_parameters(row, params)
    return Flat(row[None], params)


class Adam(nn.Module):
    """torch.optim.AdamW for an MLP, with a gradient clip, a step count and the right to sit out for each network."""

    def __init__(
        self,
        net: MLP | Flat,
        learning_rate: float | Tensor,  # a CUDA graph sees it change only if it is a tensor
        max_grad_norm: float | None = None,
        weight_decay: float = 0.0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__()
        self.flat = net.flat.detach()
        self.params = net.params
        self.learning_rate = learning_rate
        self.max_grad_norm = max_grad_norm
        self.weight_decay = weight_decay
        self.eps = eps
        self.mean = nn.Buffer(torch.zeros_like(net.flat))  # Adam's m: the running mean of the gradient
        self.square = nn.Buffer(torch.zeros_like(net.flat))  # Adam's v: that of its square
        self.count = nn.Buffer(torch.zeros_like(net.flat[:, :1]))  # (G, 1) steps taken

    def step(self, loss: Annotated[Tensor, "G"], active: Annotated[Tensor, "G"] | None = None) -> None:
        """Descend each network's own loss. Where `active` is 0, weights, moments and count all stay as they are."""
        if loss.shape != self.count.shape[:1]:  # a mean over networks would shrink each one's gradient before its clip
            raise ValueError(f"A loss needs one value for each of the {len(self.count)} networks, not {tuple(loss.shape)}.")

        # The sum hands every row exactly its own gradient. Only this net's weights are asked for, so a loss that
        # runs through another net (an actor's, through its critic) cannot move that one.
        per_layer = torch.autograd.grad(loss.sum(), self.params)
        self.descend(torch.cat([part.flatten(1) for part in per_layer], 1), active)

    def descend(self, grad: Annotated[Tensor, "G P"], active: Annotated[Tensor, "G"] | None = None) -> None:
        """One step against a gradient, which is overwritten."""
        on = 1.0 if active is None else active[:, None]
        if self.max_grad_norm is not None:
            norm = torch.linalg.vector_norm(grad, dim=1, keepdim=True)
            grad *= (self.max_grad_norm / (norm + 1e-6)).clamp_(max=1)

        # Kingma and Ba's Algorithm 1, with beta1 = 0.9 and beta2 = 0.999. a.lerp_(b, w) is a += w (b - a).
        self.count.add_(on)
        self.mean.lerp_(grad, 0.1 * on)
        self.square.lerp_(grad.square_(), 0.001 * on)
        count = self.count.clamp(min=1)
        mean = self.mean * (on / (1 - 0.9**count))
        spread = (self.square / (1 - 0.999**count)).sqrt_().add_(self.eps)
        if self.weight_decay > 0:
            self.flat.mul_(1 - self.learning_rate * self.weight_decay * on)
        self.flat.addcdiv_(mean.mul_(self.learning_rate), spread, value=-1)  # weights -= rate * mean / spread


class GRU(nn.GRU):
    """torch's GRU with one layer: the same weights, inputs and outputs. Its gradient takes a tenth of the operations."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)

    def forward(  # type: ignore[override]
        self, x: Annotated[Tensor, "T B F"], memory: Annotated[Tensor, "1 B C"] | None = None
    ) -> tuple[Annotated[Tensor, "T B C"], Annotated[Tensor, "1 B C"]]:
        if memory is None:
            memory = x.new_zeros(1, x.shape[1], self.hidden_size)
        w_input, w_memory, b_input, b_memory = self.parameters()
        from_input = nn.functional.linear(x, w_input, b_input)  # for all steps at once
        states = Recurrence.apply(from_input, memory, w_memory, b_memory)
        return states, states[-1:]


class Recurrence(torch.autograd.Function):
    """The part of a GRU that must go step by step. From the input's terms i and the memory's terms m = W h + b:

        r  = sigmoid(i_r + m_r)      how much of the memory to consult
        z  = sigmoid(i_z + m_z)      how much of it to keep
        n  = tanh(i_n + r m_n)       what to put in place of the rest
        h' = n + z (h - n)

    Autograd would take some forty operations for each step back. Most of them can be done for all steps at once.
    """

    @staticmethod
    def forward(
        ctx: Any, i: Annotated[Tensor, "T B 3*C"], start: Annotated[Tensor, "1 B C"], weight: Tensor, bias: Tensor
    ) -> Annotated[Tensor, "T B C"]:
        T, B, _ = i.shape
        C = start.shape[2]

        # Room for every step's results. The two gates are computed in the place of their m.
        m = i.new_empty(T, B, 3 * C)
        n = i.new_empty(T, B, C)
        states = i.new_empty(T, B, C)
        gates, m_n = m.split(2 * C, 2)
        r, z = gates.split(C, 2)
        i_gates, i_n = i.split(2 * C, 2)

        # unbind() makes each step's window on a tensor in one call, where x[t] would be a call for each step.
        m_at, gates_at, r_at, z_at, m_n_at = (x.unbind() for x in (m, gates, r, z, m_n))
        i_gates_at, i_n_at, n_at, state_at = (x.unbind() for x in (i_gates, i_n, n, states))
        h = start[0]
        transposed = weight.T
        for t in range(T):
            torch.addmm(bias, h, transposed, out=m_at[t])  # m = W h + b
            gates_at[t].add_(i_gates_at[t]).sigmoid_()  # r and z
            torch.addcmul(i_n_at[t], r_at[t], m_n_at[t], out=n_at[t]).tanh_()  # n
            h = torch.lerp(n_at[t], h, z_at[t], out=state_at[t])  # h'
        ctx.save_for_backward(m, n, start, states, weight)
        return states

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, from_outputs: Annotated[Tensor, "T B C"]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Below, d_x is the gradient of the loss with respect to x."""
        m, n, start, states, weight = ctx.saved_tensors
        T, B, C = n.shape
        r, z, m_n = m.split(C, 2)
        h = torch.cat([start, states[:-1]])  # the memory before each step

        # 1. The slope of h' in each term, for all steps at once. The slope of tanh is 1 - n^2, and of a sigmoid s (1 - s).
        slopes = n.new_empty(T, B, 3, C)
        slope_m_r, slope_m_z, slope_m_n = slopes.unbind(2)
        replaced = 1 - z
        slope_i_n = replaced.addcmul(replaced * n, n, value=-1)  # (1 - z) (1 - n^2)
        torch.mul(slope_i_n, r, out=slope_m_n)
        torch.mul(slope_m_n.addcmul(slope_m_n, r, value=-1), m_n, out=slope_m_r)  # slope_m_n (1 - r) m_n
        torch.mul(replaced.mul_(z), h - n, out=slope_m_z)  # z (1 - z) (h - n)

        # 2. Back through time. A memory reaches the next one through z, and through its three terms m.
        d_h = torch.cat([torch.zeros_like(start), from_outputs])  # (T + 1, B, C), the start first
        d_m = slopes.flatten(2)  # (T, B, 3 C): the same memory, since each step's slopes turn into d_m in place
        d_h_at, for_each_term, z_at, slopes_at, d_m_at = (x.unbind() for x in (d_h, d_h.unsqueeze(2), z, slopes, d_m))
        for t in reversed(range(T)):
            slopes_at[t].mul_(for_each_term[t + 1])  # d_m = slope d_h'
            d_h_at[t].addcmul_(d_h_at[t + 1], z_at[t])  # d_h += z d_h'
            d_h_at[t].addmm_(d_m_at[t], weight)  # d_h += d_m W

        # 3. The weights' gradient.
        d_weight = d_m.flatten(0, 1).T @ h.flatten(0, 1)
        d_bias = d_m.sum((0, 1))

        # 4. The input's. A gate adds i to m, so only the last third of d_i differs from d_m.
        d_i = d_m
        torch.mul(slope_i_n, d_h[1:], out=d_i[..., 2 * C :])
        return d_i, d_h[:1], d_weight, d_bias


class Moments(nn.Module):
    """The running mean and deviation of F features for each of G rows. NaN means "not seen" and is skipped."""

    def __init__(self, copies: int, features: int) -> None:
        super().__init__()
        self.sums = nn.Buffer(torch.zeros(3, copies, 1, features, dtype=torch.float64))  # of 1, x and x^2

    def learn(self, x: Annotated[Tensor, "G B F"], decay: float = 1.0) -> None:
        x = x.double()
        seen = (~x.isnan()).double()
        new_sums = torch.stack([seen, x, x * x]).nansum(2, keepdim=True)
        self.sums.mul_(decay).add_(new_sums)

    def forward(self) -> tuple[Annotated[Tensor, "G 1 F"], Annotated[Tensor, "G 1 F"]]:
        """A feature that has not varied gets a deviation of 1, so that dividing by it is safe."""
        count = self.sums[0].clamp(min=1e-9)
        mean, mean_square = self.sums[1:] / count
        variance = mean_square - mean * mean
        has_varied = variance > 1e-13 * mean_square
        return mean.float(), variance.where(has_varied, 1).sqrt().float()


def gumbel_softmax(
    logits: Annotated[Tensor, "S N A B"], one_hots: Annotated[Tensor, "choices N A"], sample: bool, elsewhere: Tensor
) -> Annotated[Tensor, "S N A B"]:
    """MADDPG's discrete action: within each mask of `one_hots` a 1 at the likeliest place, or at a `sample`d one."""
    if sample:  # the largest of logits + Gumbel noise is a draw from softmax(logits)
        logits = logits - torch.empty_like(logits).exponential_().clamp_(min=1e-20).log()
    actions = elsewhere
    for mask in one_hots[..., None]:
        soft = logits.masked_fill(~mask, -1e30).softmax(2)
        hard = torch.zeros_like(soft).scatter_(2, soft.max(2, keepdim=True).indices, 1)
        # A one-hot has no gradient. This has its value, and the softmax's gradient.
        actions = torch.where(mask, hard + (soft - soft.detach()), actions)
    return actions


# The next functions find a learner's networks by themselves, so one that you add is treated like the others.


def networks(owner: nn.Module) -> dict[str, MLP]:
    return {name: module for name, module in owner.named_modules() if isinstance(module, MLP)}


def restart(owner: nn.Module) -> None:
    """Draw new weights, and clear optimisers and moments. It works in place, since a CUDA graph points at this memory."""
    for module in owner.modules():
        if isinstance(module, Adam | Moments):
            for buffer in module.buffers():
                buffer.zero_()
    for net in networks(owner).values():
        if net.follows is None:
            net.reset()
    for net in networks(owner).values():
        if net.follows is not None:
            net.flat.copy_(net.follows)


def update_targets(owner: nn.Module, tau: Annotated[Tensor, "G"]) -> None:
    """theta' <- theta' + tau (theta - theta'), for every target network."""
    for net in networks(owner).values():
        if net.follows is not None:
            net.flat.lerp_(net.follows, tau[:, None])


def require_registered(owner: nn.Module) -> None:
    """Refuse a network in a plain list or dictionary: torch would not find it there, to train or to save."""
    for path, module in owner.named_modules():
        for name, value in vars(module).items():
            if name.startswith("_") or not isinstance(value, list | tuple | dict):
                continue
            items = value.values() if isinstance(value, dict) else value
            known = set(owner.modules())
            if any(isinstance(item, nn.Module) and item not in known for item in items):
                where = f"{path}.{name}".lstrip(".")
                raise UserError(f"The networks in `{where}` would not be trained or saved. Put them in an nn.ModuleList.")


def require_stacked(owner: nn.Module) -> None:
    """Refuse any network that `restart`, `update_targets` and the optimisers would pass over."""
    require_registered(owner)
    for name, _ in owner.named_parameters():
        raise UserError(
            f"`{name}` would never be trained, and all seeds would share it. Use a stacked.MLP and a stacked.Adam."
        )
    optimised = [module.params for module in owner.modules() if isinstance(module, Adam)]
    for name, net in networks(owner).items():
        if net.follows is None and not any(params is net.params for params in optimised):
            raise UserError(
                f"`{name}` would never be trained. Give it a stacked.Adam or, if it is a target, use make_target()."
            )


def require_as_drawn(owner: nn.Module) -> None:
    """Refuse starting weights that were set by hand where the next `restart` would undo them."""
    for name, net in networks(owner).items():
        if net.follows is None and net.flat.sum() != net.drawn:
            raise UserError(f"Your starting weights for `{name}` would be drawn anew. Set them in Agents.restart instead.")


def require_in_row(name: str, net: Adam | Flat) -> None:
    """Refuse a network whose weights have left the row that `flatten` put them in, which is all that an update changes."""
    row = net.flat.untyped_storage().data_ptr()
    if any(weight.untyped_storage().data_ptr() != row for weight in net.params):
        raise UserError(
            f"A weight of `{name}` was given new memory, and is no longer updated. Change weights in place, with copy_(). "
            "For a memory, use stacked.GRU, or leave out flatten_parameters()."
        )


def require_stepped(owner: nn.Module) -> None:
    """Once learning is well under way, refuse an optimiser that no update has used."""
    for name, module in owner.named_modules():
        if isinstance(module, Adam) and not module.count.any():
            raise UserError(f"`{name}` has never taken a step, so its network is not trained. Call its step() in `update`.")


def capture[**Inputs, Result](step: Callable[Inputs, Result], enabled: bool) -> Callable[Inputs, Result]:
    """Record `step` as a CUDA graph on its fourth call and replay it from then on; one call is always one step.

    `step` must have fixed shapes, never wait for the host, and keep its state in tensors that it changes in place.
    Each replay draws fresh random numbers, and overwrites the tensors that the previous one returned.
    A graph always reads the same memory, so the only arguments that `step` may take are the results of other such steps.
    """
    if not enabled:
        return step
    graph = torch.cuda.CUDAGraph()
    side_stream = torch.cuda.Stream()
    calls = 0
    recorded: list[Result] = []
    recorded_inputs: list[object] = []

    def replay(*inputs: Inputs.args, **named: Inputs.kwargs) -> Result:
        nonlocal calls
        calls += 1
        if calls <= 3:  # cuBLAS and autograd must first set themselves up, away from the default stream
            side_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side_stream):
                result = step(*inputs, **named)
            torch.cuda.current_stream().wait_stream(side_stream)
            return result
        if not recorded:
            recorded_inputs.extend([*inputs, *named.values()])
            with torch.cuda.graph(graph):  # records the kernels without running them
                recorded.append(step(*inputs, **named))
        if any(new is not old for new, old in zip([*inputs, *named.values()], recorded_inputs, strict=True)):
            raise UserError("A CUDA graph was given new tensors, which it would ignore. Leave out --cuda-graphs.")
        graph.replay()
        return recorded[0]

    return replay
