package control

import (
	"errors"
	"runtime"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/flow"
)

func TestABadOfferIsRefused(t *testing.T) {
	for want, o := range map[string]Offer{
		"do not fit slots of 8":             {FormatJSON: []byte(`{"size":9}`), SlotBytes: 8, SideDataBytes: 77},
		"the ring has room for 0":           {FormatJSON: []byte(`{"size":8}`), SlotBytes: 8},
		"the ring has room for -1":          {FormatJSON: []byte(`{"size":8}`), SlotBytes: 8, SideDataBytes: -1},
		"declares 183 bytes":                {FormatJSON: []byte(`{"size":8,"metadata":{"m":100}}`), SlotBytes: 8, SideDataBytes: 182},
		"with 4194305 bytes of metadata":    {FormatJSON: []byte(`{"size":8}`), SlotBytes: 8, SideDataBytes: 4<<20 + 1},
		"5000 items":                        {FormatJSON: []byte(`{"size":8,"items":5000}`), SlotBytes: 8, SideDataBytes: 4 << 20},
		"two parts have that name":          {FormatJSON: []byte(`{"parts":[{"name":"a","size":1},{"name":"a","size":1}]}`), SlotBytes: 999, SideDataBytes: 999},
		"a part has parts":                  {FormatJSON: []byte(`{"parts":[{"name":"a","parts":[{}]}]}`), SlotBytes: 999, SideDataBytes: 999},
		"a format of 1099511627776 bytes":   {FormatBytes: 1 << 40},
		"a bad format: unexpected end of J": {},
	} {
		if err := (Stream{}).FetchFormat(t.Context(), &o); !errors.Is(err, flow.ErrProtocol) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAFloodOfPartsTakesLittleMemory(t *testing.T) {
	text := []byte(`{"parts":[{}` + strings.Repeat(`,{}`, 100_000) + `]}`)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := DecodeFormat(text, 1, 1)
	runtime.ReadMemStats(&after)
	if used := after.TotalAlloc - before.TotalAlloc; err == nil || !strings.Contains(err.Error(), "more than 64 parts") || used > 4<<20 {
		t.Errorf("after %d bytes: %v", used, err)
	}
}
