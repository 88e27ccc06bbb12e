# Run as a script: writes OUTPUT, a C++ file that defines NAME as the text of INPUT.
file(READ ${INPUT} text)
file(WRITE ${OUTPUT} "#include <string_view>

namespace quench::embedded {
extern const std::string_view ${NAME};
const std::string_view ${NAME} = R\"quench_embedded(${text})quench_embedded\";
}
")
