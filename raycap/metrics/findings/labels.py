"""Which of a corpus's labels are findings."""

import re
from collections.abc import Mapping

from raycap.corpus.tables.concept_cells import CUI
from raycap.metrics.concept_names import phrases_of

_ENDING = re.compile(
    "(itis|oma|osis|iasis|ectasis|ectasia|pathy|megaly|cele|plasia|trophy|rrhage|lysis|emia|penia|lith|phyte"
    "|(pneumo|hemo|hydro|chylo)(thorax|peritoneum|pericardium|mediastinum|cephalus))$"
)
_WORDS = frozenset(
    """
    abnormality abscess achalasia adhesion agenesis aneurysm anomaly ascite atresia bulla calcification
    calculi calculus cancer cary cavitation cicatrix clot coarctation collapse compression congestion
    consolidation contusion cyst defect deformity degeneration demyelination dextrocardia dilatation disease
    dislocation disorder displacement dissection diverticulum dysfunction edema effusion embolism embolus
    emphysema empyema encephalomalacia endoleak enlargement erosion exophthalmo failure fistula foreign
    fracture gangrene hernia herniation hypertension infarct infarction infection infiltration inflammation
    injury insufficiency intussusception laceration leakage lesion malformation mass metastasis
    microcalcification neoplasm nodule obstruction occlusion opacity ossification perforation plaque pneumonia
    polyp prolapse pseudoaneurysm pseudocyst reflux regurgitation resorption rupture sepsis
    sequestration sequestrum spondylolisthesis stone stricture stroke syndrome syrinx tamponade tear
    tetralogy thickening thromboembolism thrombus tumor ulcer ulceration varicosity vegetation volvulus
    catheter clip coil defibrillator device implant pacemaker prosthesis screw stent
    """.split()  # noqa: SIM905
)
_HEALTHY = frozenset({"anastomosis", "aponeurosis", "diagnosis", "synchondrosis", "syndesmosis"})
_NOTHING = re.compile(r"no[ _-]|(normal|negative|none|healthy|other)$", re.IGNORECASE)


def findings_among(names: Mapping[str, str]) -> list[str]:
    """The names of the findings, from each label's name.

    Labels that users named themselves all count, but for one that says that nothing was found. UMLS's
    concepts are mostly anatomy and technique, so one counts if it names a disease, a lesion or a device.
    """
    kept = (name for label, name in names.items() if not CUI.fullmatch(label) or _is_finding(name))
    return sorted({name for name in kept if not _NOTHING.match(name)})


def _is_finding(name: str) -> bool:
    words = {word for phrase in phrases_of(name) for word in phrase} - _HEALTHY
    return any(word in _WORDS or _ENDING.search(word) for word in words)
