# shellcheck shell=sh
# What every suite may use. This runs in the guest, in /mnt, with $model set.

mkdir -p logs
checks=0
dmesg --level=emerg,alert,crit,err,warn | grep '0000:0[1-9]:00' >logs/warnings || true
dmesg --read-clear >logs/boot

# Usage: check NAME COMMAND...
# Runs a command or function in a subshell that stops at its first failure, and prints the result.
check() {
	checks=$((checks + 1))
	log=logs/$checks
	name=$1
	shift
	set +e
	(set -e; "$@") >"$log" 2>&1
	status=$?
	set -e
	if [ $status = 0 ]; then
		echo "ok $name"
	else
		echo "FAILED $name"
		tail -n 15 "$log" | sed 's/^/| /'
	fi
}

# Usage: within SECONDS COMMAND...     Repeats a command until it succeeds.
within() {
	deadline=$(($(date +%s) + $1))
	shift
	until "$@"; do
		[ "$(date +%s)" -lt "$deadline" ] || { echo "timed out: $*"; return 1; }
		sleep 0.2
	done
}

# Usage: port_is DEVICE STATE [PORT]
port_is() {
	grep -q "$2" "/sys/class/infiniband/$1/ports/${3:-1}/state"
}

listening() {
	[ -n "$(ss -Hltn "sport = $1")" ]
}

# Usage: pair SERVER_COMMAND CLIENT_COMMAND
# Runs two programs that meet on TCP port 18515. Both must succeed.
pair() {
	timeout 60 sh -c "exec $1" &
	server=$!
	if within 30 listening 18515 && timeout 60 sh -c "exec $2"; then
		wait $server
	else
		kill $server || true
		wait $server || true
		return 1
	fi
}

# Usage: start_opensm DEVICE [PORT]
start_opensm() {
	guid=$(cut -d: -f5- "/sys/class/infiniband/$1/ports/${2:-1}/gids/0" | tr -d :)
	opensm --guid "0x$guid" --log_file /mnt/logs/opensm >/dev/null 2>&1 &
	opensm=$!
}

stop_opensm() {
	kill "$opensm"
	within 60 has_exited "$opensm"
	wait "$opensm" || true
}

# Has the simulator give it a catastrophic error.
crash_first_card() {
	echo "crash the first card" >/dev/console
}

has_exited() {
	! grep -qs '^State:.[^Z]' "/proc/$1/status"
}

# Usage: kernel_has_warned TEXT     For a failure that a check stages. Any other warning is kept.
kernel_has_warned() {
	dmesg --read-clear --level=emerg,alert,crit,err,warn >/tmp/warnings
	grep -vF "$1" /tmp/warnings >>logs/warnings || true
	grep -F "$1" /tmp/warnings
}

no_kernel_warning() {
	dmesg --level=emerg,alert,crit,err,warn >>logs/warnings
	# README.md says why these three are the lab's doing.
	! grep -v -e 'No bridge found for' -e 'hrtimer: interrupt took' \
		-e 'unlocked secondary bus reset via: __pci_reset_function_locked' logs/warnings
}

finish() {
	check "no kernel warning" no_kernel_warning
}
