"""Generated label files and images in the publishers' layouts, with the irregularities of the real files."""

from itertools import count

from helpers import make_image

IMAGES_PER_CLASS = 4


def make_downloads(root):
    seeds = count(0, 2)

    def write_table(path, lines, line_ending="\n", encoding="utf-8"):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes("".join(line + line_ending for line in lines).encode(encoding))

    def write_image(path, label=0):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        make_image(next(seeds), int(label)).save(root / path)

    graded_indices = [(index, index % 5) for index in range(5 * IMAGES_PER_CLASS)]

    eyes = [
        (f"{index // 2}_{'right' if index % 2 else 'left'}", index // 2 % 5 if index < 30 else 0) for index in range(40)
    ]
    write_table("kaggle/trainLabels.csv", ["image,level", *(f"{name},{grade}" for name, grade in eyes)])
    for name, grade in eyes:
        write_image(f"kaggle/train/{name}.jpeg", grade)
    folds = [",".join("val" if index % 5 == fold else "train" for fold in range(5)) for index in range(30)]
    header = "ID,fold 1,fold 2,fold 3,fold 4,fold 5"
    write_table(
        "authors/Kaggle_subset.csv",
        ["ID,Class", *(f"{name}.jpeg,{grade}" for name, grade in eyes[:30])],
        encoding="utf-8-sig",
    )
    write_table(
        "authors/DR_splits.csv",
        [header, *(f"{name}.jpeg,{fold_cells}" for (name, _), fold_cells in zip(eyes, folds, strict=False))],
        encoding="utf-8-sig",
    )

    header = "image_id,adjudicated_dr_grade,adjudicated_dme,adjudicated_gradable"
    write_table(
        "grades/messidor_data.csv",
        [header, *(f"IM{index:06}.jpg,{grade},0,1" for index, grade in graded_indices), "IM999999.jpg,,,0"],
    )
    write_table("repackaged/messidor_data.csv", ["id_code,diagnosis,adjudicated_dme,adjudicated_gradable"])
    write_table(
        "adcis/messidor-2.csv",
        ["left; right ", *(f"IM{index:06}.JPG;IM{index + 1:06}.JPG" for index, _ in graded_indices[::2])],
    )
    write_table(
        "aptos/train.csv", ["id_code,diagnosis", *(f"07096{index:02}e2,{grade}" for index, grade in graded_indices)]
    )
    write_table("unrelated/train.csv", ["x,y", "1,2"])
    for index, grade in graded_indices:
        write_image(f"adcis/IMAGES/IM{index:06}.JPG", grade)
        write_image(f"aptos/train_images/07096{index:02}e2.png", grade)

    for letter, split, rows, padding in (
        ("a", "Training", graded_indices[:15], ",,,"),
        ("b", "Testing", graded_indices[:5], ""),
    ):
        header = "Image name,Retinopathy grade,Risk of macular edema " + padding
        lines = [header, *(f"IDRiD_{index:03},{grade},0{padding}" for index, grade in rows)]
        write_table(
            f"B. Disease Grading/2. Groundtruths/{letter}. IDRiD_Disease Grading_{split} Labels.csv", lines, "\r\n"
        )
        for index, grade in rows:
            write_image(f"B. Disease Grading/1. Original Images/{letter}. {split} Set/IDRiD_{index:03}.jpg", grade)
            write_image(f"C. Localization/1. Original Images/{letter}. {split} Set/IDRiD_{index:03}.jpg")

    for split, rows in (
        ("train", graded_indices[:10]),
        ("valid", graded_indices[10:15]),
        ("test", graded_indices[15:]),
    ):
        write_table(
            f"DDR-dataset/DR_grading/{split}.txt",
            [*(f"007-{index}.jpg {grade}" for index, grade in rows), "blurred.jpg 5"],
            "\r\n",
        )
        for index, grade in rows:
            write_image(f"DDR-dataset/DR_grading/{split}/007-{index}.jpg", grade)

    directory = "regular_fundus_images/regular-fundus-training"
    lines = ["patient_id,image_id,image_path,left_eye_DR_Level,right_eye_DR_Level,patient_DR_Level"]
    for index, grade in graded_indices:  # every name says left, whichever column is filled
        lines.append(
            f"{index // 2},{index // 2}_l{index % 2},\\wrong\\{index}.jpg,{f'{grade},' if index % 3 else f',{grade}'},4"
        )
        write_image(f"{directory}/Images/{index // 2}/{index // 2}_l{index % 2}.jpg", grade)
    write_table(f"{directory}/regular-fundus-training.csv", lines, "\r\n")

    lines, splits = ["types,names,type_expanded,original_name,patient_id"], ["ID,fold 1,fold 2,fold 3,fold 4,fold 5"]
    mixed_labels = [0, 0, 0, 0, 1, 1, -1]
    subsets = {
        "EyePACS-Glaucoma": [1] * 10,
        "OIA-ODIR-TRAIN": [0] * 8,
        "OIA-ODIR-TEST-ONLINE": mixed_labels,
        "HRF": mixed_labels,
    }
    subsets |= dict.fromkeys(
        ["ORIGA", "BEH", "FIVES", "sjchoi86-HRF", "REFUGE1-train", "REFUGE1-val", "PAPILA"], mixed_labels
    )
    for start, (subset, types) in zip(count(0, 100), subsets.items(), strict=False):
        for index, label in enumerate(types):
            patient = start + index // 2
            original = f"RET{patient}" if subset == "PAPILA" else f"{patient}_{'right' if index % 2 else 'left'}.jpg"
            expanded = "Unknown Glaucoma" if subset == "FIVES" and index >= 3 else ""
            lines.append(f"{label},{subset}-{index},{expanded},{original},{patient if subset == 'PAPILA' else ''}")
            splits.append(f"{original},{folds[index]}")
            write_image(f"smdg/full-fundus/full-fundus/{subset}-{index}.png", label)
    write_table("smdg/metadata - standardized.csv", lines)
    write_table("authors/Glaucoma_splits.csv", splits, encoding="utf-8-sig")

    planes = [
        (plane, "Not A Brain") for plane in ("Fetal abdomen", "Fetal femur", "Fetal thorax", "Maternal cervix", "Other")
    ]
    planes += [
        ("Fetal brain", brain_plane)
        for brain_plane in ("Trans-cerebellum", "Trans-thalamic", "Trans-ventricular", "Other")
    ]
    lines = ["Image_name;Patient_num;Plane;Brain_plane;Operator;US_Machine;Train "]
    for machine_index, machine in enumerate(["Aloka", "Aloka", "Voluson E6", "Voluson S10"]):
        for index, (plane, brain_plane) in enumerate(planes):
            lines.append(
                f"Patient{machine_index}_{index};{machine_index}{index};{plane};{brain_plane};Op. 1;{machine};1 "
            )
            write_image(f"fetal/Images/Patient{machine_index}_{index}.png")
    write_table("fetal/FETAL_PLANES_DB_data.csv", lines)
    return root
