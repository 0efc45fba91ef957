#!/bin/sh
# PrologSlurmctld and EpilogSlurmctld: tell ibweave which hosts a job runs on. See docs/jobs.md.
# Slurm waits for this script and requeues the job if it fails, so a detached copy does the work.

PATH=/usr/local/bin:/usr/bin:/bin
export PATH

if [ "${1-}" != --detached ]; then
    case ${SLURM_JOB_NODELIST-} in
    *[,[]*) ;;
    *) exit 0 ;; # one node
    esac
    (
        # Each pending addition holds a shared lock on this file, and a removal waits for those.
        exec 9<"$0"
        [ "${SLURM_SCRIPT_CONTEXT-}" = prolog_slurmctld ] && flock --shared --timeout 0.1 9
        # slurmctld kills the script's process group when it exits, so wait until the copy has left the group.
        setsid --wait sh -c 'sh "$0" --detached &' "$0"
    ) </dev/null >/dev/null 2>&1
    exit 0
fi

IBWEAVE_SMS='/var/lib/ibweave/*/api.sock'
IBWEAVE_TOKEN_FILE=
IBWEAVE_PATTERN=default
IBWEAVE_LIFETIME_S=86400
IBWEAVE_TIMEOUT_S=30
config_file=${0%.sh}.conf
[ -r "$config_file" ] && . "$config_file"

name=slurm-$SLURM_JOB_ID

# send_request SM PATH [CURL_OPTION...]: print the response body and the HTTP status, on one line.
send_request() {
    sm=$1 path=$2
    shift 2
    case $sm in
    /*) set -- "$@" --unix-socket "$sm" "http://localhost$path" ;;
    *) set -- "$@" "${sm%/}$path" ;;
    esac
    # The token goes through a pipe, because every user can read a command line.
    response=$(
        { [ -z "$IBWEAVE_TOKEN_FILE" ] || printf 'Authorization: Bearer %s\n' "$(cat "$IBWEAVE_TOKEN_FILE")"; } |
            curl --disable --silent --show-error --max-time "$IBWEAVE_TIMEOUT_S" --header @- \
                --write-out ' status=%{http_code}' "$@" 2>&1 | tr '\n' ' '
    )
    printf '%s: %s\n' "$sm" "$response"
}

# send_to_all PATH [CURL_OPTION...]: a standby rejects the request, so the current master need not be known.
send_to_all() {
    for sm in $IBWEAVE_SMS; do
        send_request "$sm" "$@" &
    done
    wait
}

case $SLURM_SCRIPT_CONTEXT in
prolog_slurmctld)
    lifetime_s=$((${SLURM_JOB_END_TIME:-0} - $(date +%s) + 3600))
    # Slurm gives a job with no time limit an end time of one year from now.
    if [ "$lifetime_s" -le 0 ] || [ "$lifetime_s" -gt $((360 * 86400)) ]; then
        lifetime_s=$IBWEAVE_LIFETIME_S
    fi
    body=$(printf '{"name": "%s", "hosts": "%s", "pattern": "%s", "lifetime_s": %s}' \
        "$name" "$SLURM_JOB_NODELIST" "$IBWEAVE_PATTERN" "$lifetime_s")
    responses=$(send_to_all /v1/jobs --header 'Content-Type: application/json' --data-raw "$body")
    action=add
    ;;
epilog_slurmctld)
    # If the wait times out, this job's own addition has timed out too.
    flock --exclusive --timeout "$IBWEAVE_TIMEOUT_S" 9
    exec 9<&-
    responses=$(send_to_all "/v1/jobs/$name" --request DELETE)
    action=remove
    ;;
*) exit 0 ;;
esac

printf '%s\n' "$responses" | grep -q 'status=200$' ||
    logger --tag ibweave-slurmctld --priority daemon.warning -- "Cannot $action job $name: $responses"
