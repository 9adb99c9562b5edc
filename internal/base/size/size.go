// Package size formats and rounds byte counts.
package size

import (
	"fmt"
	"strings"
)

// String formats n in binary units: "4 KiB", "11.9 MiB".
func String(n int) string {
	if n < 1<<10 {
		return fmt.Sprintf("%d B", n)
	}
	v, unit := float64(n)/(1<<10), 0
	for v >= 1<<10 && unit < 5 {
		v /= 1 << 10
		unit++
	}
	return fmt.Sprintf("%s %ciB", strings.TrimSuffix(fmt.Sprintf("%.1f", v), ".0"), "KMGTPE"[unit])
}

// RoundUp returns the smallest multiple of unit that is at least n.
func RoundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
