"""The files here are synthetic, in the layouts of the public datasets."""

import hashlib
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import SECOND
from ccformer.data.datasets.convert import convert_dataset
from ccformer.data.datasets.registry import KUAIRAND, KUAIREC, MOVIELENS, TAOBAO
from ccformer.data.preparation.pipeline import prepare_log
from support.logs import get_records_by_id, list_rows, write_file

KUAI_USERS = 'user_id,fans_user_num,fans_user_num_range,onehot_feat3\n1,150,"[100,1k)",949\n'
ML_1M = {
    "ml-1m/ratings.dat": "1::2::5::1000000000\n1::3::3::1000000001\n",
    "ml-1m/movies.dat": '2::"Léon": A Tale (1994)::Crime|Drama\n'.encode("latin-1"),
    "ml-1m/users.dat": "1::F::25::10::00000\n",
}


def write_zip(path, members):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def convert_and_prepare(directory, dataset, local_copy):
    source = convert_dataset(dataset, directory / "out", directory / "downloads", local_copy, None)
    return prepare_log(source, directory / "home")


def test_movielens_1m(tmp_path):
    log = convert_and_prepare(tmp_path, MOVIELENS, write_zip(tmp_path / "ml-1m.zip", ML_1M))
    assert [row[1::2] for row in list_rows(log)] == [("2", ("liked", "loved")), ("3", ())]
    movie = {"title": '"Léon": A Tale (1994)', "year": "1994", "genres": "Crime|Drama"}
    assert get_records_by_id(log.items)["2"] == movie
    assert get_records_by_id(log.users) == {"1": {"age": "25", "gender": "F", "occupation": "10"}}


def test_movielens_csv_from_directory(tmp_path):
    write_file(tmp_path / "ml/ratings.csv", "userId,movieId,rating,timestamp\n1,2,1.5,1000000000\n")
    write_file(tmp_path / "ml/movies.csv", 'movieId,title,genres\n2,"A, B",(no genres listed)\n')
    log = convert_and_prepare(tmp_path, MOVIELENS, tmp_path / "ml")
    assert list_rows(log) == [("1", "2", 10**9 * SECOND, ("disliked",))]
    assert get_records_by_id(log.items) == {"2": {"title": "A, B"}}


def test_kuairec(tmp_path):
    members = {
        "big_matrix": "user_id,video_id,play_duration,timestamp,watch_ratio\n"
        "1,5,900,1594000003.438,2.0\n1,6,100,1594000004.0,1.99\n",
        "item_categories": 'video_id,feat\n5,"[27, 9]"\n6,[8]\n',
        "item_daily_features": "video_id,date,author_id,play_cnt\n"
        "5,20200706,4,80\n5,20200705,3,9\n",
        "user_features": KUAI_USERS,
        "user_features_raw": "user_id,gender\n1,F\n",
    }
    members = {f"KuaiRec 2.0/data/{name}.csv": content for name, content in members.items()}
    log = convert_and_prepare(tmp_path, KUAIREC, write_zip(tmp_path / "KuaiRec.zip", members))
    assert list_rows(log) == [
        ("1", "5", 1594000003438000, ("liked",)),
        ("1", "6", 1594000004e6, ()),
    ]
    assert get_records_by_id(log.items) == {
        "5": {"author_id": "3", "tags": "27|9"},
        "6": {"tags": "8"},
    }
    assert log.users.kinds == {"fans_user_num": "number", "onehot_feat3_code": "category"}
    assert log.info.ignored == ()


def test_kuairand(tmp_path):
    header = "user_id,video_id,time_ms,is_click,is_like,long_view,play_time_ms,is_rand,tab\n"
    members = {
        "log_standard_4_08_to_4_21_pure": header + "1,5,1650000000001,1,0,1,9000,0,1\n",
        "log_standard_4_22_to_5_08_pure": header + "1,6,1651000000000,0,1,0,10,0,4\n",
        "log_random_4_22_to_5_08_pure": header + "1,7,1651000000000,0,0,0,10,1,4\n",
        "user_features_pure": KUAI_USERS,
        "video_features_basic_pure": "video_id,author_id,video_type,upload_dt,upload_type,"
        'video_duration,music_id,music_type,tag\n5,7,NORMAL,2022-04-10,Web,9000.0,9,9.0,"3,6"\n',
    }
    with tarfile.open(tmp_path / "KuaiRand-Pure.tar.gz", "w:gz") as archive:
        for name, content in members.items():
            archive.add(write_file(tmp_path / "member", content), f"../data/{name}.csv")
    log = convert_and_prepare(tmp_path, KUAIRAND, tmp_path / "KuaiRand-Pure.tar.gz")
    assert list_rows(log) == [
        ("1", "5", 1650000000001000, ("click", "long_view")),
        ("1", "6", 1651000000000000, ("like",)),
    ]
    assert get_records_by_id(log.items)["5"]["tags"] == "3|6"
    assert (log.items.kinds["upload_dt"], log.info.ignored) == ("date", ())
    assert not list(tmp_path.rglob("log_standard*"))


@pytest.mark.parametrize("is_renamed", [False, True])
def test_taobao(tmp_path, is_renamed):
    rows = "1,5,70,pv,1511539200\n1,5,70,cart,1511539300\n1,6,71,buy,1511539400\n1,7,72,pv,-5\n"
    archive = write_zip(tmp_path / "UserBehavior.csv.zip", {"UserBehavior.csv": rows})
    log = convert_and_prepare(
        tmp_path, TAOBAO, write_file(tmp_path / "a.txt", rows) if is_renamed else archive
    )
    assert [row[3] for row in list_rows(log)] == [("view",), ("cart",), ("buy",)]
    assert log.info.shape == "actions"
    assert get_records_by_id(log.items) == {"5": {"category": "70"}, "6": {"category": "71"}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ml.zip", "truncated", "truncated or corrupt archive"),
        ("other.csv", "a,b\n", "has no file named like ratings"),
        ("ratings.dat", "1::2::5::1000000000\n1::3", "not have the published layout"),
    ],
)
def test_invalid_local_copy_writes_nothing(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        convert_and_prepare(tmp_path, MOVIELENS, write_file(tmp_path / name, content))
    assert not list((tmp_path / "out").iterdir())


def test_download_is_verified_and_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    archive = write_zip(tmp_path / "site/ml-1m.zip", ML_1M)
    md5 = hashlib.md5(archive.read_bytes()).hexdigest()
    handler = partial(SimpleHTTPRequestHandler, directory=archive.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def fetch_dataset(directory, checksum):
            url = f"http://127.0.0.1:{server.server_port}/ml-1m.zip"
            dataset = replace(MOVIELENS, downloads={"1m": (url, checksum)})
            return convert_dataset(
                dataset, tmp_path / directory, tmp_path / "downloads", None, None
            )

        with pytest.raises(UserError, match=f"has the checksum {md5}"):
            fetch_dataset("a", "0" * 32)
        assert not list((tmp_path / "downloads").iterdir())
        assert fetch_dataset("a", md5).events[0].exists()
        archive.unlink()
        assert fetch_dataset("b", md5).events[0].exists()
        with pytest.raises(UserError, match=r"404.*--from"):
            fetch_dataset("c", "0" * 32)
        server.shutdown()
