"""bc, diffusion-policy and act: the imitation stack as it is, with a choice of heads."""

from functools import partial

from deadreckon.config.imitation import BUILT_IN, SINGLE_TASK_SMOKE, CloningConfig, HeadConfig
from deadreckon.config.recipe import Recipe, lazy
from deadreckon.types import Settings

_PUSH_T = {"chunk": 12, "products": True, "state_noise": 0.007}
_TUNED: dict[str, Settings] = {
    BUILT_IN: {"steps": 3_000, "history": 1, "chunk": 4},
    "PushT/state": {**_PUSH_T, "steps": 24_000},
    "PushT/pixels": {"steps": 38_000, "chunk": 12},
    "robosuite/Lift": {"steps": 3_000},
}
_config = partial(CloningConfig, steps=20_000, eval_every=5_000, chunk=16)
_recipe = partial(
    Recipe,
    trainer=lazy("deadreckon.imitation.trainer:ImitationTrainer"),
    policy=lazy("deadreckon.imitation.policy:ChunkPolicy"),
    evaluate=lazy("deadreckon.imitation.trainer:ImitationTrainer.evaluate_saved"),
    deploy=lazy("deadreckon.imitation.loaded:deploy"),
    policy_in={"network.": "ema.model."},
    paced=lambda steps: {"lr_updates": steps, "eval_every": -(-steps // 4)},
    tuned=_TUNED,
    for_data=lazy("deadreckon.imitation.chunk_length:for_data"),
    smoke={**SINGLE_TASK_SMOKE, "head.width": 32, "head.layers": 1, "head.sampling_steps": 2},
)

BC = _recipe(
    summary="Behaviour cloning: a Gaussian mixture over chunks of actions, from state or cameras.",
    defaults=_config(head=HeadConfig(kind="mixture")),
)
DIFFUSION_POLICY = _recipe(
    summary="Denoises chunks of actions, and so can follow demonstrators who differ.",
    defaults=_config(),
)
ACT = _recipe(
    summary="Action chunking with transformers, trained as a conditional VAE.",
    defaults=_config(head=HeadConfig(kind="act", width=128, layers=2), batch_size=64, lr=1e-3),
    tuned=_TUNED | {"PushT/state": {**_PUSH_T, "steps": 6_000}},  # As much CPU as the others.
)
