from raycap.corpus.tables.columns import USUAL
from raycap.corpus.tables.labels import table_of


def read_concepts(place, columns=USUAL):
    return dict(table_of(place, "concepts", columns).values["concepts"].items())
