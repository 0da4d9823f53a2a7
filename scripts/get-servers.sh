#!/bin/sh
# Makes sure that there is a redis-server: on PATH, else from conda-forge, else from the system's
# package manager. With "all", also fetches conda-forge's Redis and Valkey, where that is possible,
# for the compatibility tests. What it downloads goes under .tools/servers.
set -eu
servers="$(cd "$(dirname "$0")/.." && pwd)/.tools/servers"
conda=$(command -v micromamba || command -v mamba || command -v conda || true)

from_conda() {
    [ -x "$servers/$1/bin/redis-server" ] && return
    [ -n "$conda" ] && "$conda" create -y -q -p "$servers/$1" -c conda-forge --override-channels "$1" >/dev/null
}

from_system() {
    if command -v apt-get >/dev/null; then
        sudo=$([ "$(id -u)" = 0 ] || echo sudo)
        $sudo apt-get update -qq && $sudo apt-get install -y -qq redis-server >/dev/null
    else
        command -v brew >/dev/null && brew install redis
    fi
}

if ! { command -v redis-server >/dev/null || from_conda redis-server || from_system; }; then
    echo "could not install redis-server; install Redis 7 or later, and put it on PATH" >&2
    exit 1
fi
if [ "${1:-}" = all ]; then
    for server in redis-server valkey-server; do
        from_conda "$server" || echo "conda-forge's $server is not to be had; its tests will be skipped"
    done
fi
