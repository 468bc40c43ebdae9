import pytest
import timm
import torch
from monai.networks import copy_model_state

from custom.errors import InputError
from custom.networks import ScanClassifier, SliceEncoder
from custom.networks.model_file import ModelCard, ModelFile, save_model
from tests.support import logits_of


def classifier(pooling="lstm", top_slices=2):
    return ScanClassifier(
        SliceEncoder("test_resnet", pretrained=False), 3, pooling, dropout=0, normal=1, top_slices=top_slices
    )


def card_of(network, **changes):
    return ModelCard(["a", "b", "c"], None, "volumes", False, network.settings, {}, **changes)


@pytest.mark.parametrize("top_slices", [0, 2])
@pytest.mark.parametrize("pooling", ["lstm", "mean"])
def test_neither_padding_nor_other_scans_change_the_answer_even_in_training(pooling, top_slices):
    torch.manual_seed(0)
    network, scans = classifier(pooling, top_slices).train(), torch.rand(2, 7, 1, 32, 32)
    alone = logits_of(network, scans[0, :3])
    assert not torch.allclose(logits_of(network, scans[0]), alone, atol=1e-5)
    torch.testing.assert_close(logits_of(network, scans[0, :3], scans[1])[:1], alone)


def test_weights_load_from_a_local_file(tmp_path):
    original = timm.create_model("resnet18")
    torch.save(original.state_dict(), tmp_path / "weights.pth")
    encoder = SliceEncoder("resnet18", weights=str(tmp_path / "weights.pth"))
    torch.testing.assert_close(encoder.backbone.conv1.weight, original.conv1.weight.sum(1, keepdim=True))
    with pytest.raises(InputError, match="nor timm weights for densenet121"):
        SliceEncoder("densenet121", weights=str(tmp_path / "weights.pth"))


@pytest.mark.parametrize(
    ("backbone", "first_trained"), [("resnet18", "layer2.0.conv1"), ("densenet121", "features.transition1.norm")]
)
def test_frozen_stages_are_the_first_ones(backbone, first_trained):
    parameters = dict(SliceEncoder(backbone, pretrained=False, frozen_stages=2).backbone.named_parameters())
    trained = [name for name, value in parameters.items() if value.requires_grad]
    assert trained == list(parameters)[list(parameters).index(f"{first_trained}.weight") :]


def test_the_model_file_is_a_plain_state_dict_that_rebuilds_its_network(tmp_path):
    network, scan = classifier().eval(), torch.rand(4, 1, 32, 32)
    save_model(tmp_path / "model.pt", network, card_of(network))
    model = ModelFile(tmp_path / "model.pt")
    assert model.card == card_of(network)
    wanted = logits_of(network, scan)
    assert torch.equal(logits_of(model.load_into(ScanClassifier.from_settings(model.card.network)), scan), wanted)
    as_the_zoo_does = classifier().eval()
    copy_model_state(as_the_zoo_does, torch.load(tmp_path / "model.pt", weights_only=True))
    assert torch.equal(logits_of(as_the_zoo_does, scan), wanted)
    with pytest.raises(InputError, match="does not fit network_def"):
        model.load_into(classifier("mean"))


def test_nan_weights_never_replace_a_model(tmp_path):
    network = classifier()
    save_model(tmp_path / "model.pt", network, card_of(network))
    good = (tmp_path / "model.pt").read_bytes()
    network.head.linear.bias.data[0] = torch.nan
    with pytest.raises(InputError, match="no longer finite"):
        save_model(tmp_path / "model.pt", network, card_of(network))
    assert (tmp_path / "model.pt").read_bytes() == good


def test_foreign_older_and_newer_files_are_refused(tmp_path):
    network = classifier()
    torch.save(network.state_dict(), tmp_path / "foreign.pt")
    save_model(tmp_path / "newer.pt", network, card_of(network, format_version=99))
    save_model(tmp_path / "older.pt", network, card_of(network, format_version=1))
    with pytest.raises(InputError, match="Train it again"):
        ModelFile(tmp_path / "older.pt")
    with pytest.raises(InputError, match="not from this bundle"):
        ModelFile(tmp_path / "foreign.pt")
    with pytest.raises(InputError, match="newer release"):
        ModelFile(tmp_path / "newer.pt")
