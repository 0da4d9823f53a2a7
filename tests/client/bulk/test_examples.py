"""The examples of tables and folders. Each must equal its model, called directly."""

import numpy as np
import pandas as pd

from tests.support.models import serving, version_of


def test_a_table_with_gaps(tf, load, tmp_path, server, namespace, client):
    from examples import tabular

    model, frame = tabular.build(), tabular.customers()
    model.export(tmp_path / "1", verbose=False)
    columns = {name: tf.constant(frame[[name]].values.tolist()) for name in model.input}
    direct = model(columns)["churn"].numpy()[:, 0]
    assert frame["age"].isna().any()
    with serving(server.url, namespace, version_of(load(tmp_path / "1"), "churn")):
        np.testing.assert_allclose(tabular.score_frame(client, frame)["churn"], direct, atol=1e-6)
        scores = pd.read_csv(tabular.score_in_bulk(client, frame, tmp_path), index_col="id")
    assert scores["row"].tolist() == [*range(len(frame))]
    np.testing.assert_allclose(scores["churn"][frame["id"]], direct, atol=1e-6, equal_nan=False)


def test_a_folder_of_jpegs(tf, load, tmp_path, server, namespace, client):
    from examples import jpeg_folder

    jpeg_folder.export(tmp_path)
    jpeg_folder.make_photos(photos := tmp_path / "photos")
    with serving(server.url, namespace, version_of(load(tmp_path / "1"), "colours")):
        client.bulk("colours", photos, tmp_path / "out", files=True, flat=True, local=True).wait()
    scores = pd.read_parquet(tmp_path / "out")
    assert scores["path"].tolist() == sorted(map(str, photos.iterdir()))
    assert scores["row"][scores["error"].notna()].tolist() == [7]
    good = scores.drop(7)
    direct = jpeg_folder.Colours()([tf.io.read_file(path).numpy() for path in good["path"]])
    np.testing.assert_allclose(np.stack(good["means"]), direct["means"], atol=1e-4)
    assert good["colour"].tolist() == [jpeg_folder.NAMES[row % 3] for row in good["row"]]
