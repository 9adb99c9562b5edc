package bench

import (
	"fmt"
	"html"
	"math"
	"strings"

	"github.com/penstock-go/penstock/internal/base/size"
)

// The chart's geometry: a row for each size, with a panel for rate and one for latency.
const (
	chartWidth, rowHeight, firstRow = 900, 30, 92
	rateLeft, latencyLeft, panel    = 110, 530, 250
)

// Chart draws results, of which there must be some, as SVG.
func Chart(title string, results []Result) string {
	var b strings.Builder
	draw := func(format string, args ...any) { fmt.Fprintf(&b, format+"\n", args...) }
	text := func(x, y float64, class, words string) {
		draw(`<text x="%.1f" y="%.1f" class="%s">%s</text>`, x, y, class, html.EscapeString(words))
	}
	bottom := float64(firstRow + rowHeight*len(results))
	draw(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %.0f" width="%[1]d" font-family="sans-serif" font-size="13">`, chartWidth, bottom+32)
	draw(`<style>text{fill:#1f2933} .title{font-size:17px;font-weight:bold} .head{font-weight:bold} .end{text-anchor:end} .tick{fill:#616e7c;text-anchor:middle;font-size:11px} .note{fill:#616e7c}</style>`)
	draw(`<rect width="100%%" height="100%%" fill="#fff"/>`)
	text(20, 28, "title", title)
	text(20, 48, "note", results[0].Path.String())
	text(rateLeft-12, 80, "head end", "Frame")
	text(rateLeft, 80, "head", "Rate")
	text(latencyLeft, 80, "head", "Latency, p50 to p99")

	fastest, least, most := 0.0, math.Inf(1), 1.0
	for _, r := range results {
		fastest, least, most = max(fastest, r.BytesPerSecond), min(least, max(r.Latency.P50, 1)), max(most, r.Latency.P99)
	}
	low := math.Floor(math.Log10(least))
	high := max(math.Ceil(math.Log10(most)), low+1)
	place := func(micros float64) float64 { return latencyLeft + panel*(math.Log10(max(micros, 1))-low)/(high-low) }
	for decade := low; decade <= high; decade++ {
		x := place(math.Pow(10, decade))
		draw(`<path d="M%.1f %dV%.0f" stroke="#e4e7eb"/>`, x, firstRow, bottom)
		text(x, bottom+16, "tick", fmt.Sprintf("%g %s", math.Pow(10, math.Mod(decade, 3)), []string{"µs", "ms", "s", "ks"}[min(int(decade)/3, 3)]))
	}
	for i, r := range results {
		y, bar := float64(firstRow+rowHeight*i+rowHeight/2), max(panel*r.BytesPerSecond/fastest, 1)
		text(rateLeft-12, y+4, "end", size.String(r.FrameBytes))
		draw(`<rect x="%d" y="%.1f" width="%.1f" height="18" rx="2" fill="#2680c2"/>`, rateLeft, y-9, bar)
		text(rateLeft+bar+6, y+4, "", fmt.Sprintf("%.3g GB/s, %.0f/s", r.BytesPerSecond/1e9, r.FramesPerSecond))
		p50, p99 := place(r.Latency.P50), place(r.Latency.P99)
		draw(`<path d="M%.1f %.1fH%.1f" stroke="#f0b429" stroke-width="6" stroke-linecap="round"/>`, p50, y, p99)
		draw(`<circle cx="%.1f" cy="%.1f" r="6" fill="#cb6e17"/>`, p50, y)
		text(p99+12, y+4, "", fmt.Sprintf("%.0f to %.0f µs", r.Latency.P50, r.Latency.P99))
	}
	draw(`</svg>`)
	return b.String()
}
