"""The public datasets: their URLs, and the SQL that converts their columns.

Columns that leak the label, such as play time and later statistics, are left out.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dataset:
    credit: str
    downloads: dict[str, tuple[str, str]]
    """The URL and MD5 of each size. The first is the default."""
    tasks: tuple[str, ...]
    events: tuple[str, ...]
    """The first query whose <files> all exist is used, as for `items` and `users`."""
    items: tuple[str, ...]
    users: tuple[str, ...] = ()
    context: tuple[str, ...] = ()


def _read_csv(pattern: str) -> str:
    return f"read_csv(<{pattern}>, header = true, skip = 0, delim = ',', all_varchar = true)"


def _read_headerless(pattern: str, delimiter: str, names: str, encoding: str = "utf-8") -> str:
    return (
        f"read_csv(<{pattern}>, auto_detect = false, header = false, delim = '{delimiter}',"
        f" quote = '', encoding = '{encoding}', columns = {dict.fromkeys(names.split(), 'TEXT')})"
    )


def _select_kuai_users(pattern: str) -> str:
    return rf"""
        SELECT COLUMNS(lambda name: name NOT LIKE 'onehot%' AND name NOT LIKE '%_range'),
            COLUMNS('(onehot_feat\d+)') AS "\1_code"
        FROM {_read_csv(pattern)}"""


_KUAIREC_TAGS = f"""
    SELECT video_id AS item_id, replace(trim(feat, '[]'), ', ', '|') AS tags
    FROM {_read_csv("item_categories.csv*")}"""

KUAIREC = Dataset(
    credit="KuaiRec, by Gao et al. (CIKM 2022, doi:10.1145/3511808.3557220). CC BY-SA 4.0.",
    downloads={
        "big": (
            "https://zenodo.org/records/18164998/files/KuaiRec.zip",
            "261550d472c48eff4990fb13c0e5bcf7",
        )
    },
    tasks=("liked",),
    events=(
        f"""SELECT user_id, video_id AS item_id, to_timestamp(timestamp::DOUBLE) AS timestamp,
            watch_ratio::DOUBLE >= 2 AS liked FROM {_read_csv("big_matrix.csv*")}""",
    ),
    items=(
        f"""SELECT * FROM ({_KUAIREC_TAGS}) LEFT JOIN (
            SELECT DISTINCT ON (video_id) video_id AS item_id,
                COLUMNS('^(author_id|video_type|upload_dt|upload_type|video_duration)$')
            FROM {_read_csv("item_daily_features.csv*")}
            ORDER BY video_id, date) USING (item_id)""",
        _KUAIREC_TAGS,
    ),
    users=(_select_kuai_users("user_features.csv*"),),
)

KUAIRAND = Dataset(
    credit="KuaiRand, by Gao et al. (CIKM 2022, doi:10.1145/3511808.3557624). CC BY-SA 4.0.",
    downloads={
        size.lower(): (f"https://zenodo.org/records/10439422/files/KuaiRand-{size}.tar.gz", md5)
        for size, md5 in {
            "Pure": "0820331067a3784d9691136f772b35a7",
            "1K": "6b0b9c8222d67fcd4c676218edca3f1f",
            "27K": "3e3c799a24e2d23a4d2c757fbf9adf59",
        }.items()
    },
    tasks=("click", "long_view", "like"),
    context=("tab",),
    events=(
        rf"""SELECT user_id, video_id AS item_id, epoch_ms(time_ms::BIGINT) AS timestamp, tab,
            COLUMNS('^is_(click|like|follow|comment|forward|hate)$')::BOOLEAN AS "\1",
            long_view::BOOLEAN AS long_view
        FROM {_read_csv("log_standard_*.csv*")}""",
    ),
    items=(
        f"""SELECT video_id AS item_id, author_id, video_type, upload_dt, upload_type,
            video_duration, music_id, music_type, replace(tag, ',', '|') AS tags
        FROM {_read_csv("video_features_basic*.csv*")}""",
    ),
    users=(_select_kuai_users("user_features*.csv*"),),
)

# Some rows are outside the nine days that the dataset covers, as late as 2037.
_TAOBAO_ROWS = f"""
    {_read_headerless("UserBehavior.csv*", ",", "user_id item_id category action seconds")}
    WHERE seconds::BIGINT BETWEEN 1511539200 AND 1512316799"""

TAOBAO = Dataset(
    credit=(
        "Taobao UserBehavior, by Alibaba: https://tianchi.aliyun.com/dataset/649 has its terms."
        " Rows outside 25 November to 3 December 2017 are left out."
    ),
    downloads={},
    tasks=("view", "cart", "buy"),
    events=(
        f"""SELECT user_id, item_id, to_timestamp(seconds::BIGINT) AS timestamp,
            if(action = 'pv', 'view', action) AS action FROM {_TAOBAO_ROWS}""",
    ),
    items=(
        f"""SELECT item_id, arg_min(category, (seconds, category)) AS category
        FROM {_TAOBAO_ROWS} GROUP BY item_id""",
    ),
)

MOVIELENS = Dataset(
    credit=(
        "MovieLens, by GroupLens (Harper and Konstan 2015, doi:10.1145/2827872)."
        " For research only: commercial use needs their permission."
    ),
    downloads={
        size: (f"https://files.grouplens.org/datasets/movielens/ml-{size}.zip", md5)
        for size, md5 in {
            "1m": "c4d9eecfca2ab87c1945afe126590906",
            "25m": "6b51fb2759a8657d3bfcbfc42b592ada",
            "32m": "d472be332d4daa821edc399621853b57",
        }.items()
    },
    tasks=("liked", "loved"),
    events=tuple(
        f"""SELECT userId AS user_id, movieId AS item_id,
            to_timestamp(timestamp::BIGINT) AS timestamp, rating::DOUBLE >= 4 AS liked,
            rating::DOUBLE >= 5 AS loved, rating::DOUBLE <= 2 AS disliked FROM {ratings}"""
        for ratings in (
            _read_csv("ratings.csv*"),
            _read_headerless("ratings.dat", "::", "userId movieId rating timestamp"),
        )
    ),
    items=tuple(
        rf"""SELECT movieId AS item_id, title,
            regexp_extract(title, '\((\d{{4}})\)\s*$', 1) AS year,
            nullif(genres, '(no genres listed)') AS genres FROM {movies}"""
        for movies in (
            _read_csv("movies.csv*"),
            _read_headerless("movies.dat", "::", "movieId title genres", "latin-1"),
        )
    ),
    users=(
        "SELECT * EXCLUDE (zip) FROM "
        + _read_headerless("users.dat", "::", "user_id gender age occupation zip"),
    ),
)

DATASETS = {"kuairec": KUAIREC, "kuairand": KUAIRAND, "taobao": TAOBAO, "movielens": MOVIELENS}
