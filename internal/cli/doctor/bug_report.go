package doctor

import (
	"bytes"
	"cmp"
	"fmt"
	"strings"
)

// bugReportTitle is the first line of a bug report.
const bugReportTitle = "Penstock doctor's report"

// IsBugReport reports whether a file holds the output of [Facts.BugReport].
func IsBugReport(contents []byte) bool { return bytes.HasPrefix(contents, []byte(bugReportTitle)) }

// BugReport returns the text that `doctor --report` writes: the diagnosis of each host, and then the facts, which [Load] can
// read. It is made from the facts alone, and they are never given a credential.
func (f *Facts) BugReport() ([]byte, error) {
	var p page
	heading := func(text string) {
		p.line("")
		p.line("%s", text)
		p.line("%s", strings.Repeat("=", min(len(text), 100)))
	}
	host := func(role string, f *Facts) {
		heading(fmt.Sprintf("%s: %s, with penstock %s", role, cmp.Or(f.Host, "unnamed"), cmp.Or(f.Release, "of unknown version")))
		p.WriteString(Diagnose(f).String())
	}
	p.line(bugReportTitle)
	p.line("It has the hosts' names and addresses, and their hardware's identifiers. It has no password, token, key or user's data.")
	host("This host", f)
	switch peer := f.Peer; {
	case peer == nil:
	case peer.Facts != nil:
		host("The other host", peer.Facts)
	default:
		heading("The other host")
		p.line("Its facts are missing: %s", cmp.Or(peer.FactsError, peer.Error, "only --peer with --report asks for them"))
	}
	heading("The facts, for penstock doctor --from")
	facts, err := f.Encode()
	return append([]byte(p.String()), facts...), err
}

// factsIn returns the JSON at the end of a bug report, or else the whole text.
func factsIn(text []byte) []byte {
	if !IsBugReport(text) {
		return text
	}
	return text[bytes.LastIndex(text, []byte("\n{"))+1:] // every inner brace is indented
}
