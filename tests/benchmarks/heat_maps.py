"""Heat maps against medseg's lesion masks, on the half of its slices that chose nothing about them.

python -m tests.benchmarks.heat_maps MODEL...
"""

from collections import defaultdict

import fire
import numpy as np
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

from custom.data import anatomy, rendering
from custom.evaluation.evidence import grad_cam, heat_maps, opacity
from custom.networks import ScanClassifier
from custom.networks.model_file import ModelFile
from tests.support import REAL_CT

SIDE = 128


def upright(file):
    return np.asarray(Image.open(file).convert("L").transpose(Image.Transpose.ROTATE_270)) / np.float32(255)


@torch.no_grad()
def main(*models):
    scores, places = defaultdict(list), np.linspace(-1, 1, SIDE)
    for model in map(ModelFile, models):
        network, drawn = model.load_into(ScanClassifier.from_settings(model.card.network)), model.card.preprocessing
        for file in sorted((REAL_CT / "medseg/images").iterdir(), key=lambda file: int(file.stem))[49:]:
            grey = upright(file)
            outline = anatomy.outline(grey, hounsfield=False)
            box = rendering.crop_box(outline, [])
            lesions = rendering.cropped(upright(REAL_CT / f"medseg/masks/{file.stem}.png") > 0, box, SIDE).ravel() > 0.5
            slices = torch.from_numpy(rendering.render(grey, outline, box, drawn["window"], drawn["size"]))[None, None]
            cam = grad_cam(network, network.encoder.feature_maps(slices / 255), None)
            maps = {"heat map": heat_maps(cam, slices)[0].numpy(), "Grad-CAM alone": cam[0].numpy()}
            maps["centre of the image"] = -np.hypot(places[:, None], places)
            maps["brightness"] = rendering.cropped(grey, box, SIDE)
            maps["brightness within the lungs"] = opacity(slices)[0, 0].numpy()
            for name, values in maps.items() if lesions.any() else ():
                heat = rendering.cropped(values, anatomy.WHOLE_FRAME, SIDE).ravel()
                found = roc_auc_score(lesions, heat), average_precision_score(lesions, heat), lesions[heat.argmax()]
                scores[name].append(found)
    print("map | AUC | average precision | hottest pixel in a lesion")
    for name, found in scores.items():
        print(name, *(f"{value:.2f}" for value in np.mean(found, axis=0)), sep=" | ")


if __name__ == "__main__":
    fire.Fire(main)
