# shellcheck shell=sh disable=SC2034 # The suites use the variable.
# What the two suites that run rdma-core's tests share: `linux` and `pyverbs`.

pyverbs_modules="pd cq cq_events qp srq atomic addr mr device"

# Usage: cases_with OUTCOME LOG
# Prints the cases of a verbose unittest log whose outcome matches the regular expression.
cases_with() {
	awk -v outcome="$1" '
		/^test_[^ ]* \(tests\./ { name = $2; gsub(/^\(tests\.|\)$/, "", name) }
		$0 ~ "( \\.\\.\\. |^)(" outcome ")$" { print name }' "$2" | sort -u
}
