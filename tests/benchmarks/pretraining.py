"""Pre-training slices a second, beside lightly's MoCo recipe with the same network, batch and views.

python -m tests.benchmarks.pretraining WORK_DIR
"""

import copy
import os
import time
from pathlib import Path

import fire
import numpy as np
import timm
import torch
from ignite.engine import Events
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules import MoCoProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from PIL import Image
from torchvision import transforms

from custom.data.views import ContrastiveViews
from custom.engines.devices import has_bfloat16, reuse_freed_memory
from custom.parallel import loader_processes
from tests.benchmarks.timing import in_a_process
from tests.support import REAL_CT, workflow

WARM_UP = 2
SIZES = [
    ({"preset": "small", "frozen_stages": 0}, 8),
    ({"preset": "full", "batch_size": 64}, 3),  # lightly would need about 22 GB for the paper's 256
]
WORKERS = (0, 1)
if torch.cuda.is_available():
    SIZES, WORKERS = [(SIZES[0][0], 12), ({"preset": "full"}, 8)], (min(12, os.cpu_count()),)


class TwoViews:
    """Our crops, made one image at a time by torchvision, as lightly's transforms are."""

    def __call__(self, image):
        image = image.convert("L")
        return [self.view(image, *(box[0] * image.width).flatten().tolist()) for box in ContrastiveViews().boxes(1)]

    def view(self, image, left, top, width, height):
        crop = image.resize(
            image.size, Image.Resampling.BILINEAR, (left, top, left + width - 1e-3, top + height - 1e-3)
        )
        change = transforms.RandomChoice([transforms.RandomHorizontalFlip(), transforms.ColorJitter(0.4, 0.4)])
        return (transforms.functional.to_tensor(change(crop)) - 0.449) / 0.226


def rate(ends, batch_size):
    return batch_size / np.median(np.diff(ends[WARM_UP - 1 :]))


def ours(flags, steps, work):
    job = workflow("pretrain", **flags, dataset_dir=REAL_CT / "cc-ccii-128", output_dir=work)
    job.initialize()
    trainer, data, settings = map(job.parser.get_parsed_content, ("train#trainer", "data", "settings"))
    ends = []

    @trainer.on(Events.ITERATION_COMPLETED)
    def note():
        trainer.state.output["loss/contrastive"].item()
        ends.append(time.perf_counter())
        if len(ends) == WARM_UP + steps:
            trainer.terminate()

    trainer.run()
    (work / "pictures").mkdir(exist_ok=True)
    for row in range((WARM_UP + steps) * settings.batch_size):
        Image.fromarray(data.slices.batch([row]).slices[0, 0].numpy()).save(work / f"pictures/{row}.png")
    found = rate(ends, len(data.slices) / len(trainer.batches))
    return found, settings, len(data.slices), trainer.compute.device


def lightlys(pictures, settings, queue_size, device, workers, tuned):
    """`tuned` adds what the recipe lacks: channels-last, fused SGD, and bfloat16 where it is native."""
    reuse_freed_memory()  # the peer gains from our allocator settings too
    layout = torch.channels_last if tuned else torch.contiguous_format
    backbone = timm.create_model(settings.backbone, in_chans=1, num_classes=0)
    head = MoCoProjectionHead(backbone.num_features, 2048, 128)
    query_side = torch.nn.Sequential(backbone, head).to(device, memory_format=layout)
    key_side = copy.deepcopy(query_side)
    deactivate_requires_grad(key_side)
    criterion = NTXentLoss(0.07, memory_bank_size=(queue_size, 128)).to(device)
    optimizer = torch.optim.SGD(query_side.parameters(), 0.03, momentum=0.9, weight_decay=1e-4, fused=tuned)
    dataset = LightlyDataset(str(pictures), transform=TwoViews())
    ends = []
    for views, *_ in torch.utils.data.DataLoader(dataset, settings.batch_size, True, **loader_processes(workers)):
        first, second = (view.to(device, memory_format=layout) for view in views)
        update_momentum(query_side, key_side, m=settings.key_momentum)
        with torch.autocast(device.type, torch.bfloat16, enabled=tuned and has_bfloat16(device)):
            queries, keys = query_side(first), key_side(second)
        loss = criterion(queries.float(), keys.float())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
    return rate(ends, settings.batch_size)


def main(work_dir, workers=WORKERS):
    for flags, steps in SIZES:
        work = Path(work_dir).resolve() / flags["preset"]
        found, settings, *shared = in_a_process(ours, flags, steps, work)
        print(f"\n{settings.backbone}, {settings.image_size} px, batch {settings.batch_size}: ours {found:.1f}/s")
        for tuned in (False, True):
            best = max(in_a_process(lightlys, work / "pictures", settings, *shared, count, tuned) for count in workers)
            print(f"  lightly{', tuned' * tuned}: {best:.1f}/s; ours is {found / best:.2f}×", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
