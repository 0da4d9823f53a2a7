#!/bin/sh
# Installs a released commit from this repository's history under .tools/released, for the tests of
# mixed releases. It shares its dependencies with the Python that is given.
set -eu
commit=$1 python=$2
target="$(cd "$(dirname "$0")/.." && pwd)/.tools/released"

[ -d "$target/site" ] && exit
if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
    echo "$commit is not in this clone's history; the tests of mixed releases will be skipped"
    exit
fi
mkdir -p "$target"
git archive "$commit" | tar -x -C "$target"
"$python" -m pip install --quiet --no-deps --no-build-isolation --target "$target/site" "$target"
