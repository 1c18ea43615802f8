"""Generated images and label files in the layouts of the leaderboard's datasets."""

from itertools import count

from helpers import make_image
from openpyxl import Workbook

IMAGES_PER_CLASS = 6


def write_image(path, seed, label=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_image(seed, label).save(path)


def write_ham10000(root, table_name="HAM10000_metadata.csv", separator=","):
    """Each lesion has two images. Each site also has a diagnosis that is not used, whose images are absent."""
    lines, seeds = ["lesion_id,image_id,dx,dx_type,age,sex,localization,dataset"], count(0, 2)
    for site in ("vidir_modern", "rosendahl", "vidir_molemax", "vienna_dias"):
        for label, diagnosis in enumerate(["bkl", "nv", "mel", "bcc"]):
            for _ in range(IMAGES_PER_CLASS):
                seed = next(seeds)
                lines.append(f"HAM_{seed // 4:07},ISIC_{seed:07},{diagnosis},histo,80,male,scalp,{site}")
                if diagnosis != "bcc":
                    write_image(root / f"ham/part_{seed % 4}/ISIC_{seed:07}.jpg", seed, label)
    (root / "ham" / table_name).write_text("\n".join(lines).replace(",", separator) + "\n")


def write_bus_bra(root):
    """Each case has two views."""
    lines, cases = ["ID,Case,Histology,Pathology,BIRADS,Device,Width,Height,Side,BBOX"], count(1)
    for device in ("GE Logiq 5 @10-12MHz", "GE Logiq 7 @10-14MHz", "Toshiba Aplio 300 @12-14 MHz", "U-Systems @10MHz"):
        for label, pathology in [(0, "benign"), (1, "malignant")] * (IMAGES_PER_CLASS // 2):
            case = next(cases)
            for side_index, side in enumerate(["left", "right"]):
                name = f"bus_{case:04}-{side[0]}"
                lines.append(f'{name},{case},cyst,{pathology},4,{device},32,32,{side},"[1,2,3,4]"')
                write_image(root / f"BUSBRA/Images/{name}.png", 1000 + 4 * case + 2 * side_index, label)
    (root / "BUSBRA/bus_data.csv").write_text("\n".join(lines) + "\n")


def write_papila(root, diagnoses_by_eye):
    """Write {"OD": diagnoses, "OS": diagnoses}, under the publisher's three header rows."""
    seeds = count(2000, 2)
    (root / "PAPILA/ClinicalData").mkdir(parents=True)
    for eye, diagnoses in diagnoses_by_eye.items():
        workbook = Workbook()
        workbook.active.append([None, "Age", "Gender", "Diagnosis", "Refractive_Defect", None, "VF_MD"])
        workbook.active.append([None, "Age", "Gender", "Diagnosis", "dioptre_1", "dioptre_2", "VF_MD"])
        workbook.active.append(["ID"])
        for patient, diagnosis in enumerate(diagnoses, start=2):
            workbook.active.append([f"#{patient:03}", 47, 1, diagnosis, 0.75, -1.75])
            write_image(root / f"PAPILA/FundusImages/RET{patient:03}{eye}.jpg", next(seeds))
        workbook.save(root / f"PAPILA/ClinicalData/patient_data_{eye.lower()}.xlsx")


def write_pacs(root):
    seeds = count(3000, 2)
    for domain in ("art_painting", "cartoon", "photo", "sketch"):
        for label, name in [(0, "dog"), (1, "horse")] * 3:
            seed = next(seeds)
            write_image(root / f"PACS/{domain}/{name}/{seed}.png", seed, label)
