"""How training's workers meet and part."""

import os
from datetime import timedelta
from unittest import mock

from raycap.engine import process_group


def test_collectives_get_30_minutes_and_the_last_wait_is_not_one_of_them():
    context = mock.Mock(**{f"get_{name}.return_value": 1 for name in ("world_size", "local_world_size")})
    with (
        mock.patch.dict(os.environ),
        mock.patch("ray.train.get_context", return_value=context),
        mock.patch("torch.distributed", mock.Mock()) as distributed,
        mock.patch.object(process_group, "broadcast_from_rank_zero"),
        mock.patch.object(process_group, "barrier", create=True) as rays_barrier,
        process_group.process_group(gpu=False),
    ):
        assert distributed.init_process_group.call_args.kwargs.get("timeout") == timedelta(minutes=30)
    assert (rays_barrier.call_count, distributed.barrier.call_count) == (1, 0)
