"""One of two ranks that try NCCL with torch alone, so that a failure here is not megadeep's."""

import torch
import torch.distributed as dist

from megadeep.runtime.process_group import nccl_backend


def main() -> None:
    dist.init_process_group(nccl_backend())
    rank = dist.get_rank()
    total = torch.ones(1024, device="cuda:0")
    dist.all_reduce(total)
    message = total * (1 - rank)
    (dist.recv if rank else dist.send)(message, 1 - rank)
    if not (message == 2).all():
        raise SystemExit("NCCL delivered wrong values")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
