"""Plans that this release makes, beside a released bulk worker."""

import pyarrow.parquet as pq


def test_an_old_bulk_worker_runs_the_plans_it_can_and_leaves_the_rest(
    released, serve, client, tmp_path
):
    serve()
    source = tmp_path / "in.csv"
    source.write_text('Scores\n\nid;x\n\na;1,5\n;\n"b\nc";2\nd;oops\n')
    newer = client.bulk("m", source, tmp_path / "flat", key="id", flat=True)
    plain = client.bulk("m", source, tmp_path / "plain", key="id")
    old_worker = released.command("bulk", "worker")
    assert plain.wait(120).rows_failed == 1
    assert plain.causes() == {"'oops' in column 'x' is no float32": 1}
    assert (newer.status().state, newer.status().rows_done) == ("running", 0)
    assert (old_worker.stop(), "Traceback" in old_worker.log) == (0, False)
    client.bulk("m", source, tmp_path / "plain", key="id", retry_failed=True, local=True).wait()
    table = pq.read_table(tmp_path / "plain").to_pydict()
    assert (table["id"], table["y"]) == (["a", "b\nc", "d"], [[4], [5], None])
