#!/usr/bin/env bash
# Writes docker/.env with random secrets. An existing file is kept: the data needs its passwords.
set -euo pipefail
cd "$(dirname "$0")"
umask 077
if [ ! -e .env ]; then
    for name in POSTGRES_PASSWORD REDIS_PASSWORD STORE_PASSWORD \
        FEDFORGET_ADMIN_TOKEN FEDFORGET_KEY_PASSPHRASE; do
        echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
    done > .env
fi
echo "The admin token is in $PWD/.env."
