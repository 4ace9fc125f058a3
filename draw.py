"""Pictures of the particle worlds in envs.py, drawn with Pillow, so that no display is needed.

Colours are Okabe and Ito's, which stay apart under colour blindness. Shape says the same again: an agent is a
filled disc, a goal is a ring, and an obstacle is a grey disc.
"""

from typing import Annotated, Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor

import envs

PALETTE = (0, 114, 178), (230, 159, 0), (0, 158, 115), (204, 121, 167), (86, 180, 233), (213, 94, 0), (210, 195, 30)
BLUE, ORANGE = PALETTE[:2]
GREY, BLACK = (140, 140, 140), (40, 40, 40)
ZOOM = 3  # Pillow does not smooth edges, so we draw this much larger and then shrink


def frame(
    env: Any, size: int = 480, radius: float | None = None, edges: Annotated[Tensor, "count 2 2"] | None = None
) -> Image.Image:
    """World 0 of a SpeakerListener, Tag or Navigation. `radius` adds sensing circles, and `edges` line segments."""
    arena = env.size if isinstance(env, envs.Navigation) else 1.0
    image = Image.new("RGB", (ZOOM * size, ZOOM * size), "white")
    pen = ImageDraw.Draw(image, "RGBA")
    # The view is fixed, so that a GIF stands still, and has a margin, since there are no walls.
    scale, thin = ZOOM * size / (2 * arena + 0.5), ZOOM * max(1, size // 400)

    def pixel(x: float, y: float) -> tuple[float, float]:
        return ZOOM * size / 2 + scale * x, ZOOM * size / 2 - scale * y

    def discs(points: Annotated[Tensor, "count 2 B"], r: float, colours: Any, alpha: int = 255, ring: float = 0) -> None:
        """Colours are used in turn. A `ring` leaves the disc empty, and is the outline's width."""
        for k, point in enumerate(points[..., 0].tolist()):
            if all(abs(x) < arena + 1 + r for x in point):  # an absent obstacle waits far outside
                (x, y), reach, colour = pixel(*point), max(scale * r, thin), (*colours[k % len(colours)], alpha)
                box = x - reach, y - reach, x + reach, y + reach
                pen.ellipse(box, None if ring else colour, colour if ring else None, max(thin, round(scale * ring)))

    pen.rectangle([pixel(-arena, arena), pixel(arena, -arena)], None, (*GREY, 90), thin)
    agents = env.scene.pos if isinstance(env, envs.Navigation) else env.pos
    colours: Any = PALETTE if isinstance(env, envs.Navigation) and env.task == "target" else [BLUE]
    if radius is not None:
        discs(agents, min(radius, 4 * arena), colours, alpha=max(2, 36 // len(agents)))
        discs(agents, min(radius, 4 * arena), colours, alpha=70, ring=1e-6)
    for start, end in [] if edges is None else edges.tolist():
        pen.line([pixel(*start), pixel(*end)], (*BLACK, 110), thin)

    if isinstance(env, envs.Navigation):
        body = envs.CONTACT / 2
        discs(env.scene.obstacles, body, [GREY])
        if env.task in ("formation", "line"):
            discs(env.goal, 1.4 * body, [ORANGE], alpha=110, ring=0.01)
        discs(env.scene.landmarks, 1.4 * body, colours if env.task == "target" else [ORANGE], ring=0.018)
        discs(agents, body, colours)
    elif isinstance(env, envs.Tag):
        discs(env.landmarks, env.radii[0].item(), [GREY])
        discs(agents[:-1], env.radii[2].item(), [ORANGE])
        discs(agents[-1:], env.radii[-1].item(), [BLUE])
    else:  # a listener wears the colour of its goal; speakers have no position
        target = torch.cdist(env.goal[..., 0], env.landmarks[..., 0]).argmin(1)
        discs(env.landmarks, 0.1, PALETTE, ring=0.018)
        discs(agents, 0.075, [PALETTE[k % len(PALETTE)] for k in target.tolist()])
    return image.reduce(ZOOM)
