"""A MetaTensor's affine is used only if it describes the tensor's axes, with its unit applied."""

import nibabel as nib
import nrrd
import numpy as np
import PIL.Image
import pytest

import segeval

torch, monai = map(pytest.importorskip, ("torch", "monai"))
transforms, collate = monai.transforms, monai.data.list_data_collate

KEY = "label"
SHAPE, SPACING = (22, 30, 14), (1, 1.5, 4)
MONAI_STEPS = {
    "orientation": lambda: transforms.Orientationd(KEY, "SLA"),
    "spacing": lambda: transforms.Spacingd(KEY, (1.7, 0.9, 2.6), mode="nearest"),
    "resize": lambda: transforms.Resized(KEY, (26, 19, 12), mode="nearest"),
    "pad": lambda: transforms.DivisiblePadd(KEY, 8),
    "crop": lambda: transforms.CenterSpatialCropd(KEY, (17, 13, 11)),
    "random_crop": lambda: transforms.RandSpatialCropd(KEY, (18, 15, 12)),
    "crop_foreground": lambda: transforms.CropForegroundd(KEY, KEY, margin=2),
    "pad_or_crop": lambda: transforms.ResizeWithPadOrCropd(KEY, (25, 21, 16)),
    "flip": lambda: transforms.Flipd(KEY, 1),
    "random_flip": lambda: transforms.RandFlipd(KEY, 0.5),
    "rotate90": lambda: transforms.Rotate90d(KEY, 1, (0, 2)),
    "random_rotate90": lambda: transforms.RandRotate90d(KEY, 0.7),
    "zoom": lambda: transforms.Zoomd(KEY, 1.3, mode="nearest"),
    "to_tensor": lambda: transforms.ToTensord(KEY),
    "one_of": lambda: transforms.OneOf([transforms.BorderPadd(KEY, 1)]),
}
TORCH_STEPS = {
    "permute": lambda batch: batch.permute(0, 1, 4, 2, 3),
    "upsample": lambda batch: torch.nn.functional.interpolate(batch, scale_factor=(1, 1, 2)),
    "stride": lambda batch: batch[:, :, ::2],
    "sagittal_slice": lambda batch: batch[:, :, 7],
}


def load_label(path):
    return transforms.LoadImaged(KEY, ensure_channel_first=True)({KEY: str(path)})


def load_volume(spacing=SPACING, unit="mm"):
    image = nib.Nifti1Image(np.ones(SHAPE, np.uint8), np.diag([*spacing, 1.0]))
    image.header.set_xyzt_units(unit)
    nib.save(image, "label.nii")
    return load_label("label.nii")


def measure_first_axis_spacing(batch):
    """Return the Hausdorff distance of two voxels that are adjacent along the first spatial axis."""
    reference, prediction = batch.clone().zero_(), torch.zeros(batch.shape)
    corner = (0,) * (batch.ndim - 3)
    reference.as_tensor()[(0, 0, 0, *corner)] = prediction[(0, 0, 1, *corner)] = 1
    evaluator = segeval.Evaluator({"metrics": ["hd"]})
    evaluator.update(prediction, reference)
    return evaluator.compute().flat()["hd"]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_monai_pipelines_keep_their_affine(seed, lazy):
    names = np.random.default_rng(seed).choice(list(MONAI_STEPS), 4)
    pipeline = transforms.Compose([MONAI_STEPS[name]() for name in names], lazy=lazy)
    sample = pipeline.set_random_state(seed)(load_volume())
    expected = float(sample[KEY].pixdim[0])
    assert measure_first_axis_spacing(collate([sample])[KEY]) == pytest.approx(expected)


@pytest.mark.parametrize("torch_step", TORCH_STEPS)
@pytest.mark.parametrize("monai_step", [None, *MONAI_STEPS])
def test_torch_operations_make_the_affine_stale(monai_step, torch_step):
    sample = MONAI_STEPS[monai_step]()(load_volume()) if monai_step else load_volume()
    with pytest.raises(segeval.InputError, match="does not describe its axes"):
        measure_first_axis_spacing(TORCH_STEPS[torch_step](collate([sample])[KEY]))


@pytest.mark.parametrize("monai_step", MONAI_STEPS)
def test_later_transforms_do_not_hide_a_permutation(monai_step):
    sample = MONAI_STEPS[monai_step]()({KEY: load_volume()[KEY].permute(0, 3, 1, 2)})
    with pytest.raises(segeval.InputError, match="does not describe its axes"):
        measure_first_axis_spacing(collate([sample])[KEY])


def test_slices_with_valid_affine_are_scored():
    volume = load_volume()[KEY]
    assert measure_first_axis_spacing(collate([volume[..., 5]])) == SPACING[0]
    sagittal = transforms.SpatialCrop(roi_slices=np.s_[7:8, :, :])(volume)
    assert measure_first_axis_spacing(collate([transforms.SqueezeDim(1)(sagittal)])) == SPACING[1]


def test_padding_collation_keeps_the_affine():
    samples = [MONAI_STEPS["crop"]()(load_volume()), MONAI_STEPS["flip"]()(load_volume())]
    batch = monai.data.pad_list_data_collate(samples)[KEY]
    assert measure_first_axis_spacing(batch) == SPACING[0]


@pytest.mark.parametrize(("unit", "size"), [("micron", 2500), ("meter", 0.0025), ("unknown", 2.5)])
def test_nifti_unit_is_used(unit, size):
    batch = collate([load_volume((size,) * 3, unit)])[KEY]
    assert measure_first_axis_spacing(batch) == pytest.approx(2.5)


def test_nrrd_unit_is_used():
    header = {
        "space": "left-posterior-superior",
        "space directions": np.eye(3) * 2500,
        "space origin": [0, 0, 0],
        "space units": ["um"] * 3,
    }
    nrrd.write("label.nrrd", np.ones(SHAPE, np.uint8), header)
    sample = transforms.LoadImage(reader="NrrdReader", ensure_channel_first=True)("label.nrrd")
    assert measure_first_axis_spacing(collate([sample])) == pytest.approx(2.5)


@pytest.mark.parametrize(
    "step",
    [
        transforms.Resize((32, 48), mode="nearest"),
        transforms.Flip(0),
        transforms.Rotate90(),
        transforms.CenterSpatialCrop((8, 8)),
        transforms.Zoom(1.5, mode="nearest"),
        transforms.Spacing((2, 2), mode="nearest"),
    ],
)
def test_transforms_give_pixels_no_spacing(step):
    pixels = np.ones((16, 24), np.uint8)
    PIL.Image.fromarray(pixels).save("label.png")
    for tensor in (load_label("label.png")[KEY], monai.data.MetaTensor(pixels[None])):
        batch = collate([step(tensor)])
        with pytest.raises(segeval.InputError, match="no spacing"):
            measure_first_axis_spacing(batch)
        evaluator = segeval.Evaluator({"metrics": ["dice"]})
        evaluator.update(batch, batch)
        assert evaluator.compute().flat()["dice"] == 1


@pytest.mark.parametrize("is_dictionary_transform", [True, False])
def test_to_tensor_clears_the_record_but_not_the_unit(is_dictionary_transform):
    def resize_and_convert(sample, shape):
        sample = transforms.Resized(KEY, shape, mode="nearest")(sample)
        if is_dictionary_transform:
            return collate([transforms.ToTensord(KEY)(sample)[KEY]])
        return collate([transforms.ToTensor()(sample[KEY])])

    volume = resize_and_convert(load_volume(), (11, 9, 9))
    assert measure_first_axis_spacing(volume) == pytest.approx(2 * SPACING[0])
    PIL.Image.new("L", (16, 24)).save("label.png")
    with pytest.raises(segeval.InputError, match="no spacing"):
        measure_first_axis_spacing(resize_and_convert(load_label("label.png"), (32, 32)))


def test_assigned_affine_survives_transforms():
    tensor = monai.data.MetaTensor(torch.ones(1, *SHAPE), affine=np.diag([3.0, 1, 1, 1]))
    resized = transforms.Resize((11, 10, 10), mode="nearest")(tensor)
    assert measure_first_axis_spacing(collate([resized])) == pytest.approx(6)
