"""The paper's backbones. timm's bare ResNet names would give other weights, so each name pins a tag."""

from tta_bench.models.backbones import BackboneBuilder, Network, backbones, build_timm_network


def _make_pinned_builder(tagged_name: str) -> BackboneBuilder:
    def build(classes: int, image_size: int, pretrained: bool) -> Network:
        return build_timm_network(tagged_name, classes, image_size, pretrained)

    build.__doc__ = f"timm's {tagged_name}"
    build.timm_name = tagged_name  # type: ignore[attr-defined]
    return build


for _name in ("resnet18.tv_in1k", "resnet50.tv_in1k", "densenet121.tv_in1k", "efficientnet_b0.ra_in1k"):
    backbones.register(_name.partition(".")[0])(_make_pinned_builder(_name))
