#!/usr/bin/env bash
# Runs a command beside PostgreSQL, a Ray cluster and an MLflow server, all on loopback, and stops them after.
set -euo pipefail
tests=$(cd "$(dirname "$0")" && pwd)
export PATH="$tests/../.venv/bin:$PATH"
initdb=$(command -v initdb || find /usr/lib/postgresql -name initdb | sort -V | tail -1)
scratch=$(mktemp -d /tmp/services.XXXX) # short, since it holds sockets
read -r postgres_port ray_port mlflow_port < <(python -c '
import socket
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]))')

groups=()
start() {
  setsid "${@:2}" >"$scratch/$1.log" 2>&1 </dev/null &
  groups+=("-$!")
}
stop() {
  kill -INT -- "${groups[0]}" 2>/dev/null || true # PostgreSQL's fast shutdown
  kill -KILL -- "${groups[@]:1}" 2>/dev/null || true # Ray takes 30 s over a SIGTERM
  wait 2>/dev/null
  rm -rf "$scratch"
}
trap stop EXIT

# PostgreSQL refuses to run as root.
as_owner=()
mkdir "$scratch/postgres"
echo 'p@ss/w0rd' >"$scratch/password"
if ((EUID == 0)); then
  chmod 711 "$scratch" && chown postgres "$scratch/postgres" "$scratch/password"
  as_owner=(setpriv --reuid=postgres --regid=postgres --clear-groups env -C /)
fi
"${as_owner[@]}" "$initdb" -D "$scratch/postgres" -U tuner -E UTF8 -A scram-sha-256 --pwfile="$scratch/password" --no-sync >/dev/null
start postgres "${as_owner[@]}" "$(dirname "$initdb")/postgres" -D "$scratch/postgres" -h 127.0.0.1 -p "$postgres_port" -k ''

# Ray only counts these GPUs, so none need exist. The variable keeps it from taking an outward address.
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 MLFLOW_DISABLE_TELEMETRY=true
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
# Even with usage stats off, Ray sends one report, and asks the clouds' metadata addresses where it runs.
# A URL that is not valid stops the first, and this file in its home the second.
echo '{}' >"$scratch/ray_bootstrap_config.yaml"
HOME=$scratch RAY_USAGE_STATS_REPORT_URL=nowhere start ray ray start --head --block \
  --node-ip-address=127.0.0.1 --port="$ray_port" --num-cpus=3 --num-gpus=3 \
  --object-store-memory=100000000 --include-dashboard=false --disable-usage-stats --temp-dir="$scratch/ray"
MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false start mlflow mlflow server --host 127.0.0.1 --port "$mlflow_port" --workers 1 \
  --backend-store-uri "sqlite:///$scratch/mlflow.db" --artifacts-destination "$scratch/artifacts"

for port in "$postgres_port" "$ray_port" "$mlflow_port"; do
  until (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do
    ((SECONDS < 120)) || { tail "$scratch"/*.log; exit 1; }
    sleep 0.5
  done
done
export SERVETUNE_TEST_POSTGRES="postgresql://tuner:p%40ss%2Fw0rd@127.0.0.1:$postgres_port"
export SERVETUNE_TEST_RAY="127.0.0.1:$ray_port" SERVETUNE_TEST_MLFLOW="http://127.0.0.1:$mlflow_port"
"$@"
