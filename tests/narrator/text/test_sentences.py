"""Sentences in each language, in whole texts and in streams. The expected cuts are model-labelled."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnirun.narrator.text.cutter import Segmenter
from omnirun.narrator.text.segments import split
from omnirun.request.languages import detect_language

# A bar marks the end of a sentence.
TEXTS = [
    ("german", "Das Fest ist am 14. August im Hof. |Bringt z. B. Brot bzw. Obst mit. "
     "|Wir erwarten ca. 40 Gäste im Saal Nr. 5 des Hauses."),
    ("german", "Im 19. Jahrhundert war es so. |Er wurde 3. |Dann kam der 2. Weltkrieg. |Es gilt u. a. Folgendes. "
     "|Vgl. Abb. 3. |Am 1. 8. 2024 kostet es 5 Euro inkl. Steuer. |Das war 1990. |Ende."),
    ("french", "M. Dupont est là. |Mme. Roux et MM. Martin aussi. |Voir p. 12, vers 50 av. J.-C. environ. "
     "|« Quoi ? » dit-il. |Rien."),
    ("spanish", "El Sr. García y la Dra. López viven en EE. UU. desde 1990. |¿Vienes? |¡Sí! |Véase la pág. 5. |Fin."),
    ("italian", "Il sig. Rossi e il dott. Bianchi sono qui. |Vedi pag. 5. |L'avv. Verdi c'è. |La sig.ra Neri no."),
    ("portuguese", "O Sr. Silva e a Dra. Costa moram na Av. Paulista. |Veja a pág. 5. |Não é longe."),
    ("russian", "А. С. Пушкин родился в 1799 г. в Москве. |Он жил на ул. Арбат, д. 53, т. е. в центре. "
     "|Проф. Иванов пришёл. |— Привет! — сказал он. |Это я. |Да."),
    ("english", 'I am 25. |The U.S. Army came. |"One is here. |Two is here," Gov. Hale said. |Open file.Name now. '
     "|I said no. |Go. |See Fig. 3. |So do I. |Yes."),
    ("chinese", "价格是３．５元，不是３.６元。|他说：“好。|走吧。”|Mr. Smith来了！|iPhone没电了。"),
    ("japanese", "円周率は３．１４です．|「行くの？」と聞いた。|はい。"),
    ("korean", "안녕하세요. |저는 2024. 3. 1. 서울에 왔습니다. |좋아요? |네."),
]  # fmt: skip


def texts(text, **options):
    return [segment.text for segment in split(text, pack=False, **options)]


def utterances(text, size, limit=600, every_sentence=True, language=None):
    cutter = Segmenter(limit, every_sentence=every_sentence, language=language)
    fed = [x for start in range(0, len(text), size) for x in cutter.feed(text[start : start + size], last=False)]
    fed += cutter.feed("", last=True)
    return "".join(words + "\0" * ends for words, ends in fed).split("\0")[:-1]


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize(("language", "marked"), TEXTS)
def test_each_language_is_cut_by_its_own_rules(language, marked, is_given):
    text, expected = marked.replace("|", ""), [sentence.strip() for sentence in marked.split("|")]
    language = language if is_given else None
    assert texts(text, language=language) == expected
    for size in 1, 7, len(text):
        assert utterances(text, size, language=language) == expected


def test_the_language_is_told_from_the_text():
    codes = ["de", "de", "fr", "es", "it", "pt", "ru", "en"]
    assert [detect_language(text) for _, text in TEXTS[: len(codes)]] == codes


def test_each_paragraph_has_its_own_language_or_else_the_last_ones():
    expected = ["He was the first of the 14.", "August was next.", "Es ist am 14. August.", "Termin: 3. Mai."]
    assert texts("{} {}\n\n{}\n\n{}".format(*expected)) == expected


def test_a_stream_is_cut_by_the_language_that_is_given():
    assert [len(utterances("Termin: 14. August.", 1, language=x)) for x in ("German", "English")] == [1, 2]


@pytest.mark.parametrize(
    ("filler", "number"),
    [("あ", "１２，８００円"), ("あ", "12,800円"), ("あ", "３．１４"), ("あ", "１０：３０"), ("好", "一万二千八百"),
     ("a ", "12 800 000 €"), ("a ", "$1,280.50")],
)  # fmt: skip
def test_a_number_stays_whole_at_a_forced_cut(filler, number):
    for count in range(85, 155):
        text = filler * count + number + " " * (filler == "a ") + filler * 90
        assert any(number in segment for segment in texts(text)), count
        assert any(number in utterance for utterance in utterances(text, 5, limit=210)), count


def test_a_forced_cut_prefers_a_clause_to_an_abbreviation():
    first = "Es gibt " + "sehr " * 40 + "viel,"
    assert texts(f"{first} z. B. Brot bzw. Obst {'und Brot ' * 20}")[0] == first


@pytest.mark.parametrize(
    ("wrapped", "joined"),
    [
        ("the docu-\nment is", "the document is"),
        ("the docu\u00ad\r\n  ment is hy\u00adphen\u00adated", "the document is hyphenated"),
        ("THE DOCU\u00ad\nMENT", "THE DOCUMENT"),
        ("the docu\u2010\nmen-\ntation", "the documentation"),
        ("die Grö-\nße, до-\nкумент", "die Größe, документ"),
        ("a well-\nknown e-\nmail", "a well-known e-mail"),
        ("a water-proof or water-\nproof state-of-\nthe-art", "a water-proof or water-proof state-of-the-art"),
        ("illness or ill-\nness", "illness or illness"),
        ("Baden-\nBaden in 1990-\n1991", "Baden-Baden in 1990-1991"),
        ("der Ein-\nund Ausgang", "der Ein- und Ausgang"),
        ("a two-\nyear ill-\nness, old-\ner", "a two-year illness, older"),
        ("so -\nthen", "so - then"),
    ],
)  # fmt: skip
def test_a_word_that_a_line_end_broke_is_joined(wrapped, joined):
    assert texts(wrapped) == [joined]


PARTS = [
    *" \n.,1。，あ—»?",
    "am ",
    "14. ",
    "August",
    "z. B. ",
    "M. ",
    "12 800",
    "１２，８００円",
    "the ",
    "End. ",
    "Nr. ",
]


@settings(max_examples=300, derandomize=True)
@given(st.lists(st.sampled_from(PARTS), min_size=10, max_size=80), st.integers(1, 9), st.integers(4, 90), st.booleans())
def test_pieces_do_not_move_a_cut_that_looks_ahead(parts, size, limit, every_sentence):
    text = "".join(parts)
    whole = utterances(text, len(text), limit, every_sentence)
    assert utterances(text, size, limit, every_sentence) == whole
    assert [*filter(str.isalnum, "".join(whole))] == [*filter(str.isalnum, text)]
    assert all(len(utterance.encode()) <= 1.5 * limit for utterance in whole)
