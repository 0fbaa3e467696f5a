"""A user's reward. It stands alone, because raycap imports anew every module that a user's code imports."""


def size(predictions, references):
    return [len(each) / 10 for each in predictions]
