"""What each metric is called on a page, and what it means."""

_LABELS = {
    "f1": "F1",
    "macro_f1": "macro F1",
    "micro_f1": "micro F1",
    "macro_auroc": "macro AUROC",
    "macro_average_precision": "macro AP",
    "rouge1": "ROUGE-1",
    "rouge_l": "ROUGE-L",
    "bleu4": "BLEU-4",
    "cider": "CIDEr-D",
}
_MEANINGS = {
    "f1": "Twice the concepts that prediction and gold share, over the number in both together. It is "
    "taken for each image and then averaged, from 0 to 1.",
    "f1_secondary": "F1 against the manual labels, on 15 concepts of modality and anatomy only.",
    "f1_masked": "F1 after a prediction is cut to the length of a short gold list, where that helps. It is "
    "not official, and never below F1.",
    "macro_f1": "Each label's F1 over all images, averaged over the labels in the gold, so that a rare label "
    "counts as much as a common one.",
    "micro_f1": "The F1 of all labels of all images together.",
    "macro_auroc": "The chance that an image with a label scores higher for it than one without, averaged "
    "over the labels. Guessing gives 0.5.",
    "macro_average_precision": "The area under each label's curve of precision and recall, averaged over the "
    "labels. Guessing gives the share of the images that have the label.",
    "distinct_concepts": "How many different concepts were predicted at all.",
    "concepts_per_image": "How many concepts were predicted for an image, on average.",
    "rouge1": "The F1 of the words that prediction and gold share, in any order, from 0 to 1. It hardly "
    "notices a swap of left and right.",
    "rouge_l": "As ROUGE-1, but the shared words must come in the same order.",
    "cider": "The agreement of the two captions' phrases of one to four words, in which rare ones count "
    "most. It runs from 0 to 10.",
    "bleu4": "The share of the captions' phrases of one to four words that are in their gold, over the whole "
    "split, with a penalty for being short.",
    "bleu4_sentence": "As BLEU-4, but taken for each caption and then averaged.",
    "image_gain": "A caption's ROUGE-1 against its own image's gold, less its mean against the other "
    "images'. It is 0 for captions that ignore the image.",
    "over_blind": "The step's F1 or ROUGE-1 less the blind baseline's, image by image.",
    "distinct_captions": "The number of different captions, as a share of the images.",
    "name_f1": "The F1 of the concept names that the two captions mention.",
    "bertscore": "How closely each word is matched in meaning by a word of the other caption, by a language "
    "model. Unrelated captions score well above 0.",
    "bleurt": "A trained model's rating of how well the caption conveys the gold.",
    "similarity": "How well the caption fits the image itself, by an image-text model.",
    "alignscore": "How far the gold supports each sentence of the caption, by a trained model.",
    "umls_f1": "The F1 of the UMLS concepts that MedCAT finds in the two captions.",
    "nli_consistency": "How far the gold supports each sentence of the caption, by an entailment model.",
    "findings_f1": "The F1 of the findings that the two captions report, among the corpus's labels. A denied "
    "finding is not reported, a doubt counts half, and the wrong side counts nothing.",
    "chexbert_f1": "The F1 of the 14 chest observations that CheXbert reads in the two captions.",
    "radgraph_f1": "The F1 of the entities and relations that RadGraph-XL reads in the two captions.",
    "relevance": "The mean of bertscore, rouge1, bleurt and similarity.",
    "factuality": "The mean of umls_f1 and alignscore.",
    "overall": "The mean of relevance and factuality, by which the challenge ranks captions.",
}
_VARIANTS = {
    "_precision": "The part of {} that asks whether the caption's words are in the gold.",
    "_recall": "The part of {} that asks whether the gold's words are in the caption.",
    "_open": "As {}, with another model than the official one.",
    "_custom": "As {}, with another model than the official one.",
}


def label_of(metric: str) -> str:
    return _LABELS.get(metric, metric)


def meaning_of(metric: str) -> str | None:
    """None for a metric of the user's."""
    if metric.startswith("image_gain/"):
        return f"As image_gain, with {label_of(metric.partition('/')[2])} in place of ROUGE-1."
    for ending, wording in _VARIANTS.items():
        if metric not in _MEANINGS and (base := metric.removesuffix(ending)) != metric:
            return (meaning := meaning_of(base)) and f"{wording.format(label_of(base))} {meaning}"
    return _MEANINGS.get(metric)
