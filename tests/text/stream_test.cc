// From tokens to what the user sees: streaming decode, stop strings and the reply parser.

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/text_file.h"
#include "text/reply_parser.h"
#include "text/stop_strings.h"
#include "text/text_stream.h"
#include "text/utf8.h"

namespace stretto {
namespace {

const Tokenizer& qwen() {
  static const Tokenizer tokenizer = Tokenizer::load("tests/data/models/qwen3/tokenizer.json");
  return tokenizer;
}

const Tokenizer& gemma() {
  static const Tokenizer tokenizer = Tokenizer::load("tests/data/models/gemma4/tokenizer.json");
  return tokenizer;
}

// Has <|python_tag|>, and no token for any other marker.
const Tokenizer& llama() {
  static const Tokenizer tokenizer = [] {
    std::string json = read_text_file("tests/data/models/qwen3/tokenizer.json");
    json.replace(json.find("<|mask|>"), 8, "<|python_tag|>");
    json.replace(json.find("<|mask|>"), 8, "<|python_tag|>");
    for (const char* marker : {"<think>", "</think>", "<tool_call>", "</tool_call>"})
      json.insert(json.find(marker), "~");
    return Tokenizer::parse(json);
  }();
  return tokenizer;
}

bool is_valid(std::string_view text) { return valid_utf8_size(text) == text.size(); }

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  for (const char* text :
       {"ab\xFF", "ab\xC3", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80", "ab\xE0\x9F\xBF"}) {
    try {
      qwen().encode(text, false);
      ADD_FAILURE() << text;
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(), "the text is not valid UTF-8 at byte 2");
    }
  }
}

TEST(TextStream, GivesEachCharacterWholeAndAtOnce) {
  for (const Tokenizer* tokenizer : {&qwen(), &gemma()}) {
    TextStream stream(*tokenizer, true);
    std::vector<std::string> pieces;
    for (const Token token : tokenizer->encode("🦀龘", false)) pieces.push_back(stream.push(token));
    EXPECT_EQ(pieces, (std::vector<std::string>{"", "", "", "🦀", "", "", "龘"}));
    EXPECT_EQ(stream.flush(), "");
  }
}

TEST(TextStream, ReplacesOnlyTheBrokenCharacter) {
  std::vector<Token> tokens = gemma().encode("🦀龘", false);
  tokens.pop_back();
  EXPECT_EQ(gemma().decode(tokens, true), "🦀\uFFFD");
  tokens.insert(tokens.end(), {-1, gemma().size(), gemma().encode("a", false)[0]});
  EXPECT_EQ(gemma().decode(tokens, true), "🦀\uFFFDa");
}

TEST(StopStrings, HoldsBackOnlyWhatMayBeginOne) {
  StopStrings stops({"END", "", "\n\n"});
  EXPECT_EQ(stops.push("the EN"), "the ");
  EXPECT_EQ(stops.push("D"), "");
  EXPECT_TRUE(stops.stopped());
  EXPECT_EQ(stops.push("more") + stops.flush(), "");

  StopStrings missed({"aab"});
  EXPECT_EQ(missed.push("aaa"), "a");
  EXPECT_EQ(missed.push("ca"), "aac");
  EXPECT_EQ(missed.flush(), "a");
  EXPECT_FALSE(missed.stopped());

  EXPECT_THROW(StopStrings({"\xA9"}), Error);  // It would cut a character in two.
}

std::string cut_at_stop(const std::string& text, const std::vector<std::string>& stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    size_t longest = 0;
    for (const std::string& stop : stops) {
      if (text.substr(0, end).ends_with(stop)) longest = std::max(longest, stop.size());
    }
    if (longest > 0) return text.substr(0, end - longest);
  }
  return text;
}

TEST(StopStrings, MatchASimpleSearchForAnyGrouping) {
  std::mt19937 random(1);
  const auto letters = [&](size_t count) {
    std::string text;
    while (text.size() < count) text += "aab"[random() % 3];
    return text;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const std::vector<std::string> stops = {letters(2 + random() % 6), letters(2 + random() % 6)};
    StopStrings stream(stops);
    std::string text, shown;
    while (text.size() < 30) {
      const std::string piece = letters(random() % 6);
      text += piece;
      shown += stream.push(piece);
    }
    ASSERT_EQ(shown + stream.flush(), cut_at_stop(text, stops)) << text;
  }
}

const Json& tools() {
  static const Json list = parse_json(R"([{"type": "function", "function": {"name": "f", "parameters": {"properties": {
      "text": {"type": "string"}, "count": {"type": "integer"}, "on": {"type": "boolean"}, "list": {"type": "array"},
      "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "level": {"enum": ["1", "2"]},
      "zip": {"$ref": "#/$defs/zip"}, "zips": {"anyOf": [{"allOf": [{"$ref": "#/$defs/zip"}]}, {"type": "null"}]},
      "mixed": {"enum": ["1", 2]}, "loop": {"$ref": "#/properties/loop"}},
      "$defs": {"zip": {"type": "string"}, "more": {"properties": {"far": {"type": "string"}}}},
      "allOf": [{"$ref": "#/$defs/more"}]}}}])",
                                      "tools");
  return list;
}

struct Scene {
  const Tokenizer& tokenizer;
  std::string prompt;
  ReplyOptions options = {.parse_reasoning = true, .tools = &tools()};
  std::string chat_template;
  bool was_cut = false;

  // The reply as "reasoning|content|name{arguments}...".
  std::string parse(const std::vector<Token>& reply) const {
    ReplyParser parser(tokenizer, ReplySyntax::detect(tokenizer, chat_template), tokenizer.encode(prompt, false),
                       options);
    ReplyDelta all;
    for (const Token token : reply) {
      parser.push(token, all);
      EXPECT_TRUE(is_valid(all.content) && is_valid(all.reasoning));
    }
    parser.finish(all, was_cut);
    std::string summary = all.reasoning + "|" + all.content + "|";
    for (const ToolCall& call : all.tool_calls) summary += call.name + call.arguments;
    return summary;
  }

  std::string operator()(std::string_view reply) const { return parse(tokenizer.encode(reply, false)); }
};

TEST(ReplyParser, SeparatesThoughts) {
  const Scene parse{qwen(), "<|im_start|>assistant\n"};
  EXPECT_EQ(parse("<think>\nOne.\n\nTwo.\n</think>\n\n  Answer\n"), "One.\n\nTwo.|  Answer\n|");
  EXPECT_EQ(parse("<think>\n\n</think> Hi"), "|Hi|");
  EXPECT_EQ(parse("<think>\nCut "), "Cut ||");
  EXPECT_EQ(parse("\n No thought </think>\n"), "|\n No thought </think>\n|");
  EXPECT_EQ(Scene{gemma()}("<|channel>thought\nI add.<channel|>It is 15.<turn|>"), "I add.|It is 15.|");
  EXPECT_EQ(Scene{gemma()}("<|channel>thought\n<channel|>Hi"), "|Hi|");
  EXPECT_EQ(Scene{gemma()}("<|channel>though odd<channel|>Hi"), "though odd|Hi|");
}

TEST(ReplyParser, BeginsWhereThePromptEnds) {
  EXPECT_EQ((Scene{qwen(), "<|im_start|>assistant\n<think>\n"}("Hm.\n</think>\n\nHi")), "Hm.|Hi|");
  EXPECT_EQ((Scene{qwen(), "<|im_start|>assistant\n<think>\nSo"}(" far.</think>Hi")), " far.|Hi|");
  EXPECT_EQ((Scene{qwen(), "<|im_start|>assistant\n<think></think>"}("Hi")), "|Hi|");
  EXPECT_EQ((Scene{qwen(), "<think>old<|im_end|>\n<|im_start|>assistant\n"}("Hi")), "|Hi|");
  EXPECT_EQ((Scene{gemma(), "<|turn>model\n<|channel>thought\n"}("thoughtful<channel|>Hi")), "thoughtful|Hi|");
  EXPECT_EQ((Scene{gemma(), "<|turn>model\n<|channel>"}("thought\nHm<channel|>Hi")), "Hm|Hi|");
}

TEST(ReplyParser, TracksAThoughtThatItLeavesInTheContent) {
  ReplyParser parser(qwen(), ReplySyntax::detect(qwen(), ""), qwen().encode("<think>\n", false), {});
  EXPECT_TRUE(parser.in_reasoning());
  ReplyDelta delta;
  for (const Token token : qwen().encode("Hm\n</think>\n", false)) parser.push(token, delta);
  EXPECT_FALSE(parser.in_reasoning());
  EXPECT_EQ(delta.content, "Hm\n</think>\n");
}

TEST(ReplyParser, ReadsJsonCalls) {
  const Scene parse{qwen()};
  EXPECT_EQ(parse("Sure.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"}é\\\"\"}}\n</tool_call>\n"
                  "<tool_call>{\"name\": \"g\"}</tool_call>\n"),
            R"(|Sure.|f{"text":"}é\""}g{})");
  EXPECT_EQ(parse(R"(A <tool_call>{"name": "f", "arguments": "{\"on\": true}"}</tool_call>B)"), R"(|A B|f{"on":true})");
  EXPECT_EQ(parse(R"(<think><tool_call>{"name": "f"}</tool_call></think>)"),
            R"(<tool_call>{"name": "f"}</tool_call>||)");
}

TEST(ReplyParser, TypesXmlValuesByTheSchema) {
  const auto arguments = [](const std::string& key, const std::string& value) {
    return Scene{qwen()}("<tool_call>\n<function=f>\n<parameter=" + key + ">\n" + value +
                         "\n</parameter>\n</function>\n</tool_call>");
  };
  EXPECT_EQ(arguments("text", "42"), R"(||f{"text":"42"})");
  EXPECT_EQ(arguments("text", "\n a</parameter>b\n"), R"(||f{"text":"\n a</parameter>b\n"})");
  EXPECT_EQ(arguments("text", ""), R"(||f{"text":""})");
  EXPECT_EQ(arguments("count", "42"), R"(||f{"count":42})");
  EXPECT_EQ(arguments("count", "many"), R"(||f{"count":"many"})");
  EXPECT_EQ(arguments("on", "True"), R"(||f{"on":true})");
  EXPECT_EQ(arguments("list", "[1, \"a\"]"), R"(||f{"list":[1,"a"]})");
  EXPECT_EQ(arguments("maybe", "None"), R"(||f{"maybe":null})");
  EXPECT_EQ(arguments("maybe", "7"), R"(||f{"maybe":"7"})");
  EXPECT_EQ(arguments("level", "1"), R"(||f{"level":"1"})");
  for (const std::string key : {"zip", "zips", "mixed", "far"}) {
    EXPECT_EQ(arguments(key, "1"), "||f{\"" + key + R"(":"1"})");
  }
  EXPECT_EQ(arguments("zips", "null"), R"(||f{"zips":null})");
  EXPECT_EQ(arguments("mixed", "2"), R"(||f{"mixed":2})");
  EXPECT_EQ(arguments("loop", "2"), R"(||f{"loop":2})");
  EXPECT_EQ(arguments("list", "['a', None]"), R"(||f{"list":["a",null]})");
  EXPECT_EQ(arguments("on>\nfalse\n</parameter>\n<parameter=other", "1.5"), R"(||f{"on":false,"other":1.5})");
}

TEST(ReplyParser, ReadsGemmaCallsThoughTheirMarkersAreSkipped) {
  EXPECT_EQ(Scene{gemma()}(R"(<|tool_call>call:f{a:<|"|> x,"y":{<|"|>,b:[1.5,true,None],c:{<|"|>d<|"|>:-2,e f:"g"}})"
                           "<tool_call|><|tool_call>call:g{}<tool_call|>"),
            R"(||f{"a":" x,\"y\":{","b":[1.5,true,null],"c":{"d":-2,"e f":"g"}}g{})");
}

TEST(ReplyParser, TellsLlamaCallsFromJsonAnswers) {
  const Scene parse{llama()};
  EXPECT_EQ(parse(R"( {"name": "f", "parameters": {"count": 1}}; {"name": "f", "parameters": {}})"),
            R"(||f{"count":1}f{})");
  EXPECT_EQ(parse(R"(<|python_tag|>{"name": "g", "parameters": {}})"), "||g{}");
  for (const std::string reply : {R"( {"name": "Ada"} )", R"(See {"name": "f", "parameters": {}})"}) {
    EXPECT_EQ(parse(reply), "|" + reply + "|");
  }
}

TEST(ReplyParser, GivesABadCallBackAsContent) {
  const std::string deep =
      R"(<tool_call>{"name": "f", "arguments": {"a": )" + std::string(500, '[') + std::string(500, ']');
  for (const std::string& reply : std::vector<std::string>{
           "A\n<tool_call>\n{\"name\": \"f\", \"argu", "<tool_call></tool_call>\n",
           "<tool_call>{\"name\": 1}</tool_call>", "<tool_call>{\"name\": \"f\"} and</tool_call>",
           "<tool_call>{\"name\": \"f\", \"args\": {}}</tool_call>", deep + "}}</tool_call>",
           "<tool_call><function=f><parameter=text>Malm",
           R"(<tool_call>{"name": "f", "arguments": {"text": "say "hi" now"}}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": {"text": "C:\new\dir"}}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": {"on": true, "on": false}}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": {"on": true}, "count": 1}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": {"text": "<tool_call><function=f></function></tool_call>)"}) {
    EXPECT_EQ(Scene{qwen()}(reply), "|" + reply + "|");
  }
  for (const std::string reply : {"<|tool_call>call:f{a:<|\"|>Malm", "<|tool_call>call:f{a:b}<tool_call|>"}) {
    EXPECT_EQ(Scene{gemma()}(reply), "|" + reply + "|");
  }
  EXPECT_EQ(Scene{qwen()}("<tool_call>{<tool_call>{\"name\": \"f\"}</tool_call>"), "|<tool_call>{|f{}");
}

TEST(ReplyParser, FindsMarkersInTheTextOnlyIfTheyHaveNoToken) {
  const std::string reply = "<think>a < b</think> <thin <tool_call>{\"name\": \"f\"}</tool_call><";
  EXPECT_EQ((Scene{.tokenizer = llama(), .chat_template = "<think> <tool_call>"}(reply)), "a < b|<thin <|f{}");
  EXPECT_EQ(Scene{qwen()}.parse(qwen().encode(MarkedText{reply, {{0, reply.size()}}})), "|" + reply + "|");
}

TEST(ReplyParser, MarkersCountOnlyWhereTheyCanStand) {
  const Scene parse{qwen()};
  const std::string call = R"(<tool_call>{"name": "f"}</tool_call>)";
  for (const std::string& answer : std::vector<std::string>{"Models write <think> and then </think>.",
                                                            "Write `" + call + "`.", "Like so:\n```\n" + call + "\n```",
                                                            R"(As in <tool_call>{"name": "other"}</tool_call>.)"}) {
    EXPECT_EQ(parse(answer), "|" + answer + "|");
  }
  EXPECT_EQ(parse("The <tool_call> tag opens one.\n" + call), "|The <tool_call> tag opens one.|f{}");
  EXPECT_EQ(parse("```\nx\n```\n" + call), "|```\nx\n```|f{}");

  const std::string text = "<think>a</think> </tool_call><tool_call> b";
  const std::string expected = R"(||f{"text":")" + text + "\"}";
  EXPECT_EQ(parse(R"(<tool_call>{"name": "f", "arguments": {"text": ")" + text + "\"}}</tool_call>"), expected);
  const auto xml = [](const std::string& value) {
    return "<tool_call><function=f><parameter=text>" + value + "</parameter></function></tool_call>";
  };
  EXPECT_EQ(parse(xml(text)), expected);
  EXPECT_EQ(parse(xml(xml("x"))), R"(||f{"text":")" + xml("x") + "\"}");
  EXPECT_EQ(parse(xml("a <parameter=x> b")), R"(||f{"text":"a <parameter=x> b"})");
  EXPECT_EQ(Scene{gemma()}(R"(<|tool_call>call:f{text:<|"|>a<tool_call|><|"|>}<tool_call|>)"),
            R"(||f{"text":"a<tool_call|>"})");
}

TEST(ReplyParser, MendsSlipsThatHaveOneReading) {
  const auto call = [](const std::string& arguments) {
    return R"(<tool_call>{"name": "f", "arguments": )" + arguments;
  };
  const Scene parse{qwen()};
  EXPECT_EQ(parse(call("{\"text\": \"a\n\tb\"}}</tool_call>")), R"(||f{"text":"a\n\tb"})");
  EXPECT_EQ(parse(call(R"({'text': 'it\'s "\d"', on: True,}}</tool_call>)")),
            R"(||f{"text":"it's \"\\d\"","on":true})");
  EXPECT_EQ(parse(call(R"({"count": 123456789012345678901234}}})")), R"(||f{"count":123456789012345678901234})");
  EXPECT_EQ(parse(call("{}</tool_call>") + call("{}}") + call("{}")), "||f{}f{}f{}");
  EXPECT_EQ(parse("<tool_call>\n```json\n[{\"name\": \"f\"}, {\"name\": \"f\"}]\n```\n</tool_call>"), "||f{}f{}");

  const std::string xml = "<tool_call>\n<function=f>\n<parameter=text>\na\n";
  for (const char* end :
       {"</parameter>\n</tool_call>", "</function>\n</tool_call>", "</parameter>\n</function>", "</tool_call>"}) {
    EXPECT_EQ(parse(xml + end), R"(||f{"text":"a"})");
  }
  EXPECT_EQ(parse(xml + "<parameter=on>\ntrue\n</parameter>\n</function>\n</tool_call>"),
            R"(||f{"text":"a","on":true})");
  EXPECT_EQ(parse(xml + "</function>\n</tool_call>\n" + xml + "</parameter>\n</function>\n</tool_call>"),
            R"(||f{"text":"a"}f{"text":"a"})");

  // More arguments may have been on their way.
  const Scene cut{.tokenizer = qwen(), .was_cut = true};
  EXPECT_EQ(cut(xml + "</parameter>"), "|" + xml + "</parameter>|");
  EXPECT_EQ(cut(call("{}}")), "||f{}");
}

TEST(ReplyParser, TakesTheCallsThatEndAnUnclosedThought) {
  const std::string call = R"(<tool_call>{"name": "f"}</tool_call>)";
  const Scene parse{qwen(), "<think>\n"};
  EXPECT_EQ(parse("Hm.\n\n" + call + "\n" + call + "\n"), "Hm.||f{}f{}");
  EXPECT_EQ(parse(call + " or not."), call + " or not.||");
  EXPECT_EQ(parse(call + " No, this: " + call), call + " No, this:||f{}");
  EXPECT_EQ((Scene{.tokenizer = qwen(), .prompt = "<think>", .was_cut = true}(call)), call + "||");
}

TEST(ReplyParser, ReadsMistralCalls) {
  std::string json = read_text_file("tests/data/models/qwen3/tokenizer.json");
  for (size_t at = 0; (at = json.find("<tool_call>")) != std::string::npos;) json.replace(at, 11, "[TOOL_CALLS]");
  const Tokenizer mistral = Tokenizer::parse(json);
  for (const Tokenizer* tokenizer : {&qwen(), &mistral}) {
    EXPECT_EQ((Scene{.tokenizer = *tokenizer, .chat_template = "[TOOL_CALLS]"}(
                  R"([TOOL_CALLS] [{"name": "f", "arguments": {"on": true}, "id": "123456789"}, {"name": "g"}])")),
              R"(||f{"on":true}g{})");
    EXPECT_EQ(
        (Scene{.tokenizer = *tokenizer, .chat_template = "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK]"}(
            R"([THINK]Hm[/THINK]So.[TOOL_CALLS]f[ARGS]{"text": "[TOOL_CALLS]"}[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{})")),
        R"(Hm|So.|f{"text":"[TOOL_CALLS]"}f{})");
  }
}

TEST(ReplyParser, StopStringsApplyToTheAnswerAlone) {
  Scene parse{qwen()};
  parse.options.stop = {"STOP", "\n"};
  EXPECT_EQ(parse("\n<think>a STOP\nb\n</think>\n\nc \nd"), "a STOP\nb|c |");
  EXPECT_EQ(parse("<think>a</think>B STO"), "a|B STO|");
  EXPECT_EQ(parse("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"STOP\"}}\n</tool_call>STOP x"),
            R"(||f{"text":"STOP"})");
}

TEST(ReplyParser, SaysWhichPartEachTokenBelongsTo) {
  ReplyParser parser(qwen(), ReplySyntax::detect(qwen(), ""), {}, {.parse_reasoning = true, .tools = &tools()});
  ReplyDelta delta;
  std::map<ReplyPart, std::string> parts;
  for (const char* text : {"<think>Hm</think>", "\n\n", "So it is.", R"(<tool_call>{"name": "f"}</tool_call>)"}) {
    for (const Token token : qwen().encode(text, false)) parts[parser.push(token, delta)] += qwen().bytes(token);
  }
  EXPECT_EQ(parts[ReplyPart::kThought], "<think>Hm</think>\n\n");
  EXPECT_EQ(parts[ReplyPart::kAnswer], delta.content);
  EXPECT_EQ(parts[ReplyPart::kToolCall], R"(<tool_call>{"name": "f"}</tool_call>)");
}

TEST(ReplyParser, WithNothingToParseIsPlainDecoding) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 1000; ++trial) {
    const Tokenizer& tokenizer = trial % 2 == 0 ? qwen() : gemma();
    const Scene scene{tokenizer, "", {.skip_special_tokens = trial % 4 < 2, .stop = {">a", "e<", "><|"}}, "<think>"};
    std::vector<Token> tokens(30);
    // Half from the ids at which the two tokenizers keep their markers.
    for (Token& token : tokens) token = random() % 2 ? random() % 800 : trial % 2 ? random() % 12 : 762 + random() % 4;
    const std::string text = tokenizer.decode(tokens, scene.options.skip_special_tokens);
    ASSERT_EQ(scene.parse(tokens), "|" + cut_at_stop(text, scene.options.stop) + "|");
  }
}

}  // namespace
}  // namespace stretto
