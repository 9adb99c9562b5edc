package cli

import (
	"os"
	"strings"
	"unsafe"

	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// blankSecrets overwrites the tokens and passwords on the command line, which every user can read in the process
// list. The strings of os.Args are that very memory, so they are replaced by copies first.
func blankSecrets() {
	shown := os.Args
	os.Args = make([]string, len(shown))
	for i, arg := range shown {
		os.Args[i] = strings.Clone(arg)
	}
	for i, arg := range shown {
		for _, s := range new(natsclient.Config).Settings() {
			value, inline := strings.CutPrefix(arg, "--"+s.Flag+"=")
			switch {
			case !s.Secret:
			case inline:
				blank(s.Flag, value)
			case arg == "--"+s.Flag && i+1 < len(shown):
				blank(s.Flag, shown[i+1])
			}
		}
	}
}

// blank overwrites a flag's value in place. Of URLs it leaves the first scheme and the last host: a badly
// written password may hold any character, so nothing between those is known to be harmless.
func blank(flag, value string) {
	if flag == "nats" {
		value = value[:max(strings.LastIndex(value, "@"), 0)]
		for _, scheme := range []string{"nats://", "tls://"} {
			value = strings.TrimPrefix(value, scheme)
		}
	}
	memory := unsafe.Slice(unsafe.StringData(value), len(value))
	for i := range memory {
		memory[i] = 'x'
	}
}
