from pathlib import Path

import pytest
import torch
from monai.visualize import GradCAM

from custom.data.scan import Scan
from custom.evaluation.evidence import grad_cam, heat_maps, slice_margins
from custom.evaluation.predictions import Prediction
from custom.evaluation.scan_report import urgency
from custom.networks import ScanClassifier, SliceEncoder
from custom.networks.fast_form import FastEncoder
from custom.networks.model_file import ModelCard


class Margin(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, slices):
        return slice_margins(self.network, self.network.encoder(slices), 1)[:, None]


def test_heat_maps_equal_monais_grad_cam():
    torch.manual_seed(0)
    network = ScanClassifier(SliceEncoder("resnet18", pretrained=False), 3).eval()
    slices = torch.randint(256, (1, 1, 128, 128), dtype=torch.uint8)
    expected = GradCAM(Margin(network).eval(), "network.encoder.backbone.layer4").compute_map(slices / 255, class_idx=0)
    found = grad_cam(network, FastEncoder(network.encoder, bfloat16=False)(slices), 1).relu()
    assert expected.max() > 0
    assert found.flatten().tolist() == pytest.approx(expected.flatten().tolist(), abs=expected.max().item() / 100)


def test_heat_goes_to_the_hazy_patch_in_the_telling_region_and_never_outside_the_lungs():
    slices = torch.full((1, 1, 128, 128), 255, dtype=torch.uint8)
    slices[..., 16:112, 16:112] = 50
    slices[..., 24:40, 24:40] = slices[..., 88:104, 88:104] = 150
    cams = torch.zeros(1, 4, 4)
    cams[0, 2:, 2:] = 1
    heat = heat_maps(cams, slices)[0]
    assert heat[23:25, 23:25].min() > 0.95 and heat[6:10, 6:10].max() == heat[29:].max() == 0 and heat[20, 25] < 0.4


def test_the_most_urgent_scan_comes_first():
    card, scan = ModelCard(["sick", "well"], "well", "volumes", False, {}, {}), Scan(path=Path(), files=[])
    rows = [
        Prediction(scan, "review", "", "sick", [0.9, 0.1]),
        Prediction(scan, "ok", "", "sick", [0.6, 0.4]),
        Prediction(scan, "review", "", "well", [0.1, 0.9]),
        Prediction(scan, "failed"),
        Prediction(scan, "ok", "", "well", [0.4, 0.6]),
        Prediction(scan, "ok", "", "well", [0.0, 1.0]),
        Prediction(scan, "skipped"),
    ]
    assert sorted(rows[3:] + rows[2::-1], key=lambda row: urgency(row, card)) == rows
