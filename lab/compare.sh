# shellcheck shell=bash
# Functions for the bench-* scripts. Each measurement prints one number, and `compare` alternates between two.
: "${ROUNDS:=3}" "${PASS:=1}" # runs of each side, and seconds in a run

# field KEY: the first number with that key in the JSON on standard input
field() { awk -v key="\"$1\":" '$1 == key && !seen++ {print $2 + 0}'; }
median() { sort -g | awk '{v[NR] = $1} END {print v[int((NR + 1) / 2)]}'; }
free_port() { echo $((20000 + RANDOM % 10000)); }

# bench KEY SIZE FLAG...: one figure from `penstock bench`
bench() { penstock bench --json --duration "${PASS}s" --sizes "$2" "${@:3}" | field "$1"; }

# commands SIZE FLAG...: frames a second through `producer … pattern` and `consumer`
commands() {
  local url
  read -r url < <(exec penstock serve --listen 127.0.0.1:0 2>/dev/null)
  local server=$!
  producer bench pattern --nats "$url" --quiet --frame-bytes "$1" --duration "${PASS}s" "${@:2}" 2>/dev/null &
  consumer bench --nats "$url" --quiet --timeout 30s --report - "${@:2}" 2>/dev/null |
    awk '$1 == "\"frames\":" {n = $2} $1 == "\"seconds\":" {print (n - 1) / $2}'
  kill "$server"
  wait
}

# ucx TEST SIZE COUNT FLAG...: messages a second for tag_bw, and median µs for tag_lat (half a round trip)
ucx() {
  local port column=NF
  port=$(free_port)
  [[ $1 == tag_bw ]] || column=2
  ucx_perftest -p "$port" >/dev/null 2>&1 &
  for _ in {1..50}; do
    sleep 0.1
    ucx_perftest 127.0.0.1 -p "$port" -t "$1" -s "$2" -n "$3" -w "$(($3 / 10 + 1))" -f "${@:4}" 2>/dev/null |
      awk "/^ *[0-9]/ {v = \$$column} END {if (!v) exit 1; print v}" && break
  done
  wait $!
}

# iperf STREAMS: bytes a second over loopback. Each stream has its own processes, as an iperf3 before 3.16 has one thread.
iperf() {
  local port stream
  port=$(free_port)
  for ((stream = 0; stream < $1; stream++)); do
    iperf3 -s -1 -B 127.0.0.1 -p $((port + stream)) >/dev/null &
    (sleep 0.2 && iperf3 -c 127.0.0.1 -p $((port + stream)) -l 1M -t "$PASS" -f k) &
  done | awk '/receiver/ {v += $(NF - 2)} END {print v * 1000 / 8}'
}

# best NAME 'VALUE...' COMMAND...: the value of variable NAME that gives the highest result, or the lowest if LOWEST is set
best() {
  local value
  for value in $2; do echo "$(export "$1=$value" && "${@:3}") $value"; done | sort "-g${LOWEST:+r}" | awk 'END {print $2}'
}

# compare LABEL 'OURS' 'THEIRS': the two medians and their ratio
compare() {
  local ours=() theirs=()
  for ((round = 0; round < ROUNDS; round++)); do
    ours+=("$(eval "$2")") theirs+=("$(eval "$3")")
  done
  row "$1" "$(printf '%s\n' "${ours[@]}" | median)" "$(printf '%s\n' "${theirs[@]}" | median)"
}

row() {
  awk -v label="$1" -v a="$2" -v b="$3" 'BEGIN {
    if (a + 0 && b + 0) printf "%-58s %12.6g %12.6g %7.2f\n", label, a, b, a / b
    else printf "%-58s %12s %12s   no ratio: is each tool installed?\n", label, a + 0 ? a : "none", b + 0 ? b : "none"}'
}
heading() { printf '%-58s %12s %12s %7s\n' "$1" Penstock peer ratio; }
