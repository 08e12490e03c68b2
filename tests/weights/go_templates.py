"""Templates in Go's language, written for these tests, and the prompts that Ollama 0.24 renders from them."""

from ragserve.records import Message

CHAT = [Message("system", "Be brief."), Message("user", "One?"), Message("assistant", "Two."), Message("user", 'Ü"?')]
RENDERED = {
    "{{ if .System }}<S>{{ .System }}\n{{ end }}<U>{{ .Prompt }}\n<A>{{ .Response }}<E>\n": (
        '<S>Be brief.\n<U>One?\n<A>Two.<E>\n<U>Ü"?\n<A>'
    ),
    "[{{ with .System }}{{ . }} {{ else }}- {{ end }}{{ .Prompt }}] ": '[Be brief. One?] Two.[- Ü"?] ',
    """{{- /* Who spoke last? */ -}}
{{ $asked := -1 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "user" "tool" }}{{ $asked = $i }}{{ end }}{{ end }}
{{- if or .System (gt (len .Tools) 0) }}{% {{ .System }} #}{{ end }}
{{- range .Tools }}{{ .Function.Parameters | toTypeScriptType }}{{ end }}
{{ range $i, $_ := .Messages }}
  {{- $last := eq (len (slice $.Messages $i)) 1 -}}
  {{- if eq .Role "system" }}{{ continue }}
  {{- else if and (ne .Role "assistant") (not .ToolCalls) }}{{ printf "%s}}%s" `\\n` .Content | json }}
    {{- if eq $i $asked }}!{{ end }}
  {{- else }} {{ (index $.Messages 0).Role }}:{{ .Content }}{{ "\\t" }}
  {{- end }}{{ if $last }}😀
{{ end }}
{{- end }}""": '{% Be brief. #}\n"\\\\n}}One?" system:Two.\t"\\\\n}}Ü\\"?"!😀\n',
}
