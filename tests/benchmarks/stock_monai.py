"""The peer: a stock MONAI pipeline from files to CSV, with our network and slice count."""

from pathlib import Path

import fire
import torch
from monai import transforms
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.handlers import ClassificationSaver, from_engine

from custom.networks import TrainedClassifier
from custom.networks.model_file import ModelFile
from custom.parallel import loader_processes


def is_body(voxels):
    return voxels > -500


def main(dataset_dir, checkpoint, output_dir, reader, workers):
    model = ModelFile(checkpoint)
    size, slices, window = (model.card.preprocessing[name] for name in ("size", "slices", "window"))
    preprocessing = transforms.Compose(
        [
            transforms.LoadImaged("image", reader=reader, ensure_channel_first=True),
            transforms.Orientationd("image", "IPL", labels=(("L", "R"), ("P", "A"), ("I", "S"))),
            transforms.CropForegroundd("image", "image", select_fn=is_body),
            transforms.Resized("image", (slices, size, size), mode="trilinear"),
            transforms.ScaleIntensityRanged("image", *window, 0, 1, clip=True),
        ]
    )
    data = Dataset([{"image": str(path)} for path in sorted(Path(dataset_dir).iterdir())], preprocessing)
    saver = ClassificationSaver(
        output_dir,
        batch_transform=lambda batch: [item["image"].meta for item in batch],
        output_transform=from_engine("pred"),
    )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    SupervisedEvaluator(
        device,
        DataLoader(data, **loader_processes(workers)),
        TrainedClassifier(model).to(device),
        prepare_batch=lambda batch, device, *_, **__: (batch["image"].as_tensor().to(device), None),
        postprocessing=transforms.Activationsd("pred", softmax=True),
        val_handlers=[saver],
    ).run()


if __name__ == "__main__":
    fire.Fire(main)
