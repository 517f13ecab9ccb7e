"""The corpora that need no download, made from the English help text that ships with Python."""

from itertools import cycle, islice

_NO_VOWELS = str.maketrans("", "", "aeiouAEIOU")
_WORDS_PER_PHRASE = (2, 5, 1, 3, 8, 2, 4, 3, 12)


def python_docs() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def python_docs_pairs() -> list[tuple[str, ...]]:
    """Phrases of many lengths, each without its vowels and then with them. None is repeated."""
    words = (word for text in python_docs() for word in text.split() if word.isalpha())
    phrases = []
    for count in cycle(_WORDS_PER_PHRASE):
        if not (phrase := " ".join(islice(words, count))):
            break
        phrases.append(phrase)
    pairs = [(phrase.translate(_NO_VOWELS), phrase) for phrase in dict.fromkeys(phrases)]
    return [(source, target) for source, target in pairs if source.strip()]
