"""A PostgreSQL server that drops its connections, and URLs in less usual forms."""

import secrets
from contextlib import closing

import pytest
from sqlalchemy import make_url, text

from servetune.tuner.stores.database import Database
from servetune.tuner.trials.failure import RunFailed

WRITE = text("update servetune_version set version_num = version_num")


def as_administrator(url, statement):
    import psycopg

    with psycopg.connect(f"{url.rpartition('/')[0]}/postgres", autocommit=True) as connection:
        connection.execute(statement.replace("NAME", make_url(url).database))


def drop_connections(url):
    as_administrator(
        url, "select pg_terminate_backend(pid, 5000) from pg_stat_activity where datname = 'NAME'"
    )


@pytest.mark.services
def test_a_lost_lock_is_taken_again_unless_another_command_has_it(postgres, tmp_path):
    with closing(Database(tmp_path, postgres)) as ours, closing(Database(tmp_path, postgres)) as theirs:
        with ours.lock("study"):
            drop_connections(postgres)
            assert ours.write(WRITE) == 1
            with theirs.lock("study") as was_free:
                assert not was_free
            drop_connections(postgres)
            with (
                theirs.lock("study") as was_free,
                pytest.raises(RunFailed, match="another command has taken"),
            ):
                ours.write(WRITE)
        assert was_free


@pytest.mark.services
def test_every_use_of_a_store_that_is_away_says_that_the_command_resumes(postgres, tmp_path):
    with closing(Database(tmp_path, postgres)) as database:
        as_administrator(postgres, "alter database NAME allow_connections false")
        drop_connections(postgres)
        uses = (
            lambda: database.write(WRITE),
            database.lock("a").__enter__,
            lambda: database.optuna.has_study("a"),
        )
        for use in uses:
            with pytest.raises(RunFailed, match=r"not currently accepting.*The same command resumes"):
                use()


@pytest.mark.services
@pytest.mark.parametrize("password", ["ab{cd}ef", "ab{ef", "{}"])
def test_a_password_may_hold_braces(password, postgres, tmp_path):
    user, url = f"user_{secrets.token_hex(4)}", make_url(postgres)
    as_administrator(postgres, f"create user {user} superuser password '{password}'")
    with closing(
        Database(tmp_path, f"postgresql://{user}:{password}@{url.host}:{url.port}/{url.database}")
    ) as database:
        assert not database.optuna.has_study("a")


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("postgresql+psycopg2://me@127.0.0.1:1/x", "plain postgresql://"),
        ("postgresql+pg8000://me@127.0.0.1:1/x", "plain postgresql://"),
        ("postgresql://me:pw@127.0.0.1:1,127.0.0.1:2/x", "?host=HOST:PORT&host=HOST:PORT"),
        ("postgres://127.0.0.1,127.0.0.1/x", "?host=HOST:PORT&host=HOST:PORT"),
    ],
)
def test_a_url_in_another_form_gets_the_form_that_works(url, advice, servetune):
    servetune("tune", f"search.storage={url}").assert_refused(advice)
