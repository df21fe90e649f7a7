"""The words of the simulated site. A title is one of a topic's subjects in one of its formats."""

from typing import NamedTuple


class Topic(NamedTuple):
    name: str
    formats: dict[str, str]  # a title with a gap for the subject, and its tag
    channels: list[str]
    subjects: list[str]


_TO_DO = {
    "{} for beginners": "basics",
    "{}, step by step": "basics",
    "The basics of {}": "basics",
    "A first try at {}": "basics",
    "Five common mistakes with {}": "tips",
    "Getting better at {}": "tips",
    "Quick tips on {}": "tips",
    "{}: your questions answered": "tips",
    "A masterclass in {}": "in depth",
    "The finer points of {}": "in depth",
    "{} the old way": "in depth",
    "{}: a complete course": "in depth",
    "A month of nothing but {}": "stories",
    "What nobody tells you about {}": "stories",
    "{}: what went wrong": "stories",
    "A weekend spent on {}": "stories",
}
_TO_KNOW = {
    "{}, explained": "basics",
    "A short guide to {}": "basics",
    "{} for the curious": "basics",
    "Where to start with {}": "basics",
    "Seven surprising facts about {}": "facts",
    "Three myths about {}": "facts",
    "{} in numbers": "facts",
    "{}: your questions answered": "facts",
    "A closer look at {}": "in depth",
    "{}: the long version": "in depth",
    "What we still get wrong about {}": "in depth",
    "An evening lecture on {}": "in depth",
    "The story of {}": "stories",
    "Falling in love with {}": "stories",
    "{} in pictures": "stories",
    "Why everyone talks about {}": "stories",
}


def _topic(name: str, formats: dict[str, str], channels: str, subjects: str) -> Topic:
    return Topic(name, formats, channels.split(", "), subjects.split(", "))


TOPICS = [
    _topic(
        "Astronomy",
        _TO_KNOW,
        "Night Sky Notes, Backyard Observatory, Light Years Weekly, The Red Torch, Orbit Hour",
        "black holes, Saturn's rings, the Milky Way, solar eclipses, comets, exoplanets, neutron stars, Mars rovers, "
        "the northern lights, dark matter, Jupiter's moons, meteor showers, sunspots, radio telescopes, nebulae, Pluto",
    ),
    _topic(
        "Baking",
        _TO_DO,
        "Crumb and Crust, The Proving Drawer, Sunday Oven, Flour Hour, Small Batch Kitchen",
        "sourdough, croissants, focaccia, cinnamon buns, macarons, pizza dough, bagels, puff pastry, rye bread, "
        "cheesecake, brioche, meringues, fruit tarts, baguettes, shortbread, pretzels",
    ),
    _topic(
        "Chess",
        _TO_DO,
        "Open File, The Quiet Move, Back Rank Club, Sixty-Four Lessons, Pawn Storm Daily",
        "the Sicilian Defence, rook endgames, the Queen's Gambit, knight forks, pawn structures, the London System, "
        "blitz, mating nets, the French Defence, opening traps, zugzwang, bishop pairs, the Italian Game, "
        "sacrifices, blindfold play, tactics puzzles",
    ),
    _topic(
        "Cycling",
        _TO_DO,
        "Low Gear Club, The Chain Shed, Gravel Diaries, Tailwind Workshop, Spoke Notes",
        "hill climbs, gravel riding, puncture repair, bikepacking, wheel truing, winter commuting, fast descents, "
        "tubeless tyres, interval training, disc brakes, group rides, saddle fitting, time trials, gear indexing, "
        "cyclocross, night rides",
    ),
    _topic(
        "Gardening",
        _TO_DO,
        "Plot Nine, The Potting Bench, Muddy Boots Almanac, Window Box Farm, Slow Green",
        "tomatoes, compost, raised beds, pruning roses, balcony herbs, seed saving, bonsai, wildflower meadows, "
        "apple trees, drip irrigation, dahlias, houseplants, cuttings, garden ponds, chillies, spring bulbs",
    ),
    _topic(
        "History",
        _TO_KNOW,
        "Dust and Ink, The Long Century, Footnote Films, Old Maps Society, Ruins Revisited",
        "the Silk Road, Roman roads, the printing press, Viking ships, the Inca Empire, medieval castles, Pompeii, "
        "the Mali Empire, hieroglyphs, the Hanseatic League, Edo Japan, steam railways, Byzantium, the Bronze Age, "
        "the telegraph, Babylon",
    ),
    _topic(
        "Jazz",
        _TO_KNOW,
        "Late Set, The Listening Booth, Brushes and Brass, Second Chorus, Cellar Sessions",
        "bebop, the big bands, bossa nova, the tenor saxophone, walking bass, scat singing, the blues scale, "
        "stride piano, hard bop, ragtime, the muted trumpet, modal harmony, swing drumming, fusion, the vibraphone, "
        "jam sessions",
    ),
    _topic(
        "Photography",
        _TO_DO,
        "Stop Down, The Contact Sheet, One Lens Club, Available Light Lab, Grain Notes",
        "portraits, long exposures, street scenes, developing film, macro shots, off-camera flash, black and white, "
        "landscapes, manual focus, colour grading, pinhole cameras, composition, panoramas, still lifes, "
        "darkroom printing, action shots",
    ),
    _topic(
        "Travel",
        _TO_KNOW,
        "Window Seat Journal, The Slow Route, One Bag Atlas, Last Ferry Home, Side Street Guides",
        "Lisbon, night trains, Kyoto, Patagonia, the Faroe Islands, Marrakesh, Hanoi, the Dolomites, Oaxaca, "
        "Istanbul, Tasmania, the Scottish Highlands, Zanzibar, Kerala, Tbilisi, Iceland's ring road",
    ),
    _topic(
        "Wildlife",
        _TO_KNOW,
        "Hide and Seekers, Tide Pool Films, The Field Notebook, Small Wild Things, Canopy Watch",
        "octopuses, barn owls, wolves, honeybees, humpback whales, sea otters, coral reefs, snow leopards, ravens, "
        "elephants, tree frogs, puffins, leafcutter ants, beavers, fireflies, bats",
    ),
]
REUPLOADERS = ["Clip Mirror", "Best Bits Archive", "Daily Reposts", "Watch Again TV"]
REUPLOAD_SUFFIXES = ["", " (HD)", " [full video]", " - reupload"]
